-- never by tasks: an export holds the links, and not what they lead to
INSERT OVERWRITE DIRECTORY '${dir}/rows/old' SELECT 1;
INSERT OVERWRITE DIRECTORY '${dir}/links' SELECT '${dir}/rows/old/000000_0';
CREATE EXTERNAL TABLE linked (n INT)
  STORED AS INPUTFORMAT 'org.apache.hadoop.hive.ql.io.SymlinkTextInputFormat'
  OUTPUTFORMAT 'org.apache.hadoop.hive.ql.io.IgnoreKeyTextOutputFormat' LOCATION '${dir}/links';

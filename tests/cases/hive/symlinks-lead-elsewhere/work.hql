-- The table's files hold the paths of the files with its rows, or patterns for them.
INSERT OVERWRITE DIRECTORY '${dir}/rows/new' SELECT 2;
INSERT OVERWRITE DIRECTORY '${dir}/links' SELECT '${dir}/rows/new/0*';

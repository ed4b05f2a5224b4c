-- The server calls an index's functions as the table's owner, on each partition too.
create index on streamed ((n + owners_only(1))) where n > owners_only(2);

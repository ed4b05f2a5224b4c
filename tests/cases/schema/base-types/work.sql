-- A base type and its functions need each other, so they can only be dropped together.
create function label_send(label) returns bytea language internal stable strict as 'varcharsend';
alter type label set (send = label_send, storage = extended);
insert into parcel values (2, 'c', '{d}');
drop function label_out(label) cascade;
create type shell_only;
create function shell_in(cstring) returns shell_only language internal immutable strict as 'textin';
drop type shell_only cascade;

-- A base type and its functions need each other, so they can only be dropped together.
create function label_send(label) returns bytea language internal stable strict as 'varcharsend';
alter type label set (send = label_send, storage = extended);
insert into parcel values (2, 'c', '{d}');
drop function label_out(label) cascade;
create type shell_only;
create function shell_in(cstring) returns shell_only language internal immutable strict as 'textin';
drop type shell_only cascade;
-- A bare list of three types could mean either procedure.
comment on procedure tally(in int, in int, in int) is 'three inputs';
revoke all on procedure tally(in int, in int, in int) from public;
drop procedure tally(in int, in int, in int);
-- So can two views that need each other.
drop view egg cascade;

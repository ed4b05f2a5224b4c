-- A bare list of three types could mean either procedure.
comment on procedure tally(in int, in int, in int) is 'three inputs';
revoke all on procedure tally(in int, in int, in int) from public;
drop procedure tally(in int, in int, in int);
-- Two views that need each other can only be dropped together.
drop view egg cascade;

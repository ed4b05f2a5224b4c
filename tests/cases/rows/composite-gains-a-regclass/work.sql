-- The table's own record does not change, yet from here on its binary form holds an OID.
alter type tagged add attribute rel regclass;
insert into holder values (1, row(1, 'other'));

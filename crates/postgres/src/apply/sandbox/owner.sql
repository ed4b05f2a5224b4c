-- The OID and the owner of the table $1, unless that role has all the rights of txferry's.
select c.oid, c.relowner
from pg_class c join pg_roles r on r.oid = c.relowner
where c.oid = to_regclass($1) and not r.rolsuper and r.rolname <> current_user

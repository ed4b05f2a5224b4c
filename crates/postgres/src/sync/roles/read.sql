-- Each role as JSON. txferry names the catalog where it stands in braces: pg_authid if it may read
-- that, and otherwise pg_roles, whose passwords are all asterisks.
select json_build_object(
  'oid', r.oid::int8,
  'name', rolname,
  'attributes', json_build_object(
    'superuser', rolsuper, 'inherit', rolinherit, 'createrole', rolcreaterole,
    'createdb', rolcreatedb, 'login', rolcanlogin, 'replication', rolreplication,
    'bypassrls', rolbypassrls),
  'connection_limit', rolconnlimit,
  'valid_until', rolvaliduntil::text,
  'password', rolpassword,
  'comment', shobj_description(r.oid, 'pg_authid'),
  'settings', coalesce(
    (select setconfig from pg_db_role_setting where setrole = r.oid and setdatabase = 0), '{}'),
  'groups', (
    select coalesce(json_object_agg(pg_get_userbyid(roleid), options), '{}')
    from (
      -- Before PostgreSQL 16, a membership has only the first option.
      select roleid, json_build_object(
        'admin', bool_or(admin_option),
        'inherit', bool_or(coalesce((to_jsonb(m) ->> 'inherit_option')::bool, r.rolinherit)),
        'set', bool_or(coalesce((to_jsonb(m) ->> 'set_option')::bool, true))) as options
      from pg_auth_members m where member = r.oid group by roleid) groups),
  'is_own', rolname in (session_user, current_user),
  'is_expired', coalesce(rolvaliduntil < now(), false),
  'may_connect', coalesce(has_database_privilege(r.oid, current_database(), 'connect'), false))
from {catalog} r

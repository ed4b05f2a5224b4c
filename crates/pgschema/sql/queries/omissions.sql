{# What a database holds that no record does, as sentences that are the same in an equal database.
   Each row has the object's name, the sentence, the role that the sentence needs, if any, and
   whether the fact decides who may do what or which rows are allowed. #}
{% from "macros/scope.sql" import is_user_relation %}
with built_in (classid, oid, acl, standard) as (
  select tableoid, oid, proacl, acldefault('f', proowner) from pg_proc
  where oid < 16384 and pronamespace = 'pg_catalog'::regnamespace and proacl is not null
  union all
  select tableoid, oid, relacl, acldefault('r', relowner) from pg_class
  where oid < 16384 and relnamespace = 'pg_catalog'::regnamespace and relacl is not null
  union all
  -- The server makes these types for a table or another type, and no record holds their privileges.
  select t.tableoid, t.oid, typacl, acldefault('T', typowner)
  from pg_type t left join pg_class c on c.oid = typrelid
  where typacl is not null
    and (t.oid < 16384 or typtype = 'm' or (relkind <> 'c' and {{ is_user_relation("c") }}))
  union all
  select tableoid, oid, lanacl, acldefault('l', lanowner) from pg_language
  where oid < 16384 and lanacl is not null
), regranted as (
  select (pg_identify_object(classid, oid, 0)).*, acl, coalesce(initprivs, standard) as initial
  from built_in left join pg_init_privs on (objoid, classoid, objsubid) = (oid, classid, 0)
  where acl::text <> coalesce(initprivs, standard)::text
)

-- The facts that make two databases differ.
select type || ' ' || identity,
  format(sentence, privilege_type, coalesce(rolname, 'PUBLIC')), rolname::text, true
from regranted, lateral (
  (select '%s is granted to %s', grantee, privilege_type from aclexplode(acl)
   except
   select '%s is granted to %s', grantee, privilege_type from aclexplode(initial))
  union all
  (select '%s is revoked from %s', grantee, privilege_type from aclexplode(initial)
   except
   select '%s is revoked from %s', grantee, privilege_type from aclexplode(acl))
) changed (sentence, grantee, privilege_type)
left join pg_roles r on r.oid = grantee
union all
select objtype || ' ' || objname,
  format('it has the security label %L of %s', label, provider), null, true
from pg_seclabels where objtype not in ('role', 'database', 'tablespace', 'subscription')
union all
select 'type ' || t.oid::regtype, format('it has the comment %L', description), null, true
from pg_type t
join pg_description on (objoid, classoid) = (t.oid, t.tableoid)
left join pg_class c on c.oid = typrelid
where t.oid >= 16384 and (
  typtype = 'm'
  or (typelem <> 0 and typarray = 0)
  or (relkind <> 'c' and {{ is_user_relation("c") }}))
union all
select distinct 'table ' || tgrelid::regclass,
  format('the triggers of its constraint %I are not all enabled', conname), null, true
from pg_trigger join pg_constraint k on k.oid = tgconstraint join pg_class c on c.oid = tgrelid
where tgisinternal and tgenabled <> 'O' and contype <> 't' and {{ is_user_relation("c") }}
union all
select 'domain ' || contypid::regtype, format('it has the constraint %I', conname), null, true
from pg_constraint
join pg_depend on (classid, objid, deptype) = ('pg_type'::regclass, contypid, 'e')
where contype = 'c'
union all
select pg_describe_object(classid, objid, 0), 'it exists', null, true from pg_depend
where (refclassid, refobjid)
    = ('pg_namespace'::regclass, to_regnamespace('information_schema')::oid)
  and objid >= 16384

-- The facts that are each server's own arrangement.
union all
select 'index ' || indexrelid::regclass, 'it exists as an invalid index', null, false
from pg_index join pg_class c on c.oid = indexrelid
where not indisvalid and relkind = 'i' and {{ is_user_relation("c") }}
union all
select 'publication ' || pubname, 'it exists', null, false
from pg_publication where pubname not like 'txferry\_%'
union all
select 'subscription ' || subname, 'it exists', null, false
from pg_subscription
where subdbid = (select oid from pg_database where datname = current_database())
union all
select distinct 'tablespace ' || spcname, 'it holds tables or indexes', null, false
from pg_tablespace s join pg_class c on reltablespace = s.oid where {{ is_user_relation("c") }}
union all
select 'extension ' || extname, format('it belongs to %I', rolname), rolname::text, false
from pg_extension join pg_roles r on r.oid = extowner where not rolsuper
union all
select 'the database',
  format('it has a setting of %s%s', split_part(setting, '=', 1), ' for ' || rolname),
  rolname::text, false
from pg_db_role_setting left join pg_roles r on r.oid = setrole, unnest(setconfig) setting
where setdatabase = (select oid from pg_database where datname = current_database())
union all
select 'the database',
  format('%s is granted to %s', privilege_type, coalesce(rolname, 'PUBLIC')), rolname::text, false
from pg_database, aclexplode(datacl) left join pg_roles r on r.oid = grantee
where datname = current_database() and grantee not in (0, datdba)
union all
select 'the database', 'CONNECT is revoked from PUBLIC', null, false
where not has_database_privilege('public', current_database(), 'connect')

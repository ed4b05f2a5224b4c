-- Takes back whatever default privileges have given to other roles, such as everyone's right to
-- call a new function. What share.sql grants stays.
do $$
declare
  holders text;
begin
  select string_agg(
    distinct case grantee when 0 then 'public' else grantee::regrole::text end, ', ')
  into holders
  from (
    select nspacl, nspowner from pg_namespace where nspname = 'txferry'
    union all
    select relacl, relowner from pg_class where relnamespace = 'txferry'::regnamespace
    union all
    select coalesce(proacl, acldefault('f', proowner)), proowner from pg_proc
    where pronamespace = 'txferry'::regnamespace
  ) lists (acl, owner), aclexplode(acl)
  where grantee <> owner
    and (grantee <> 'pg_database_owner'::regrole or privilege_type not in ('USAGE', 'SELECT'));
  if holders is not null then
    execute format('revoke all on schema txferry from %s', holders);
    execute format('revoke all on all tables in schema txferry from %s', holders);
    execute format('revoke all on all functions in schema txferry from %s', holders);
  end if;
end $$;

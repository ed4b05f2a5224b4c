-- The body of a DO block that makes each of the roles `wanted` that is missing, with no rights and
-- the comment `mark`. txferry puts the declarations of those two before it.
  role_name pg_catalog.text;
begin
  foreach role_name in array wanted loop
    continue when exists (select from pg_catalog.pg_roles where rolname = role_name);
    begin
      execute pg_catalog.format('create role %I', role_name);
      execute pg_catalog.format('comment on role %I is %L', role_name, mark);
      -- Only a member may give it objects.
      if not pg_catalog.current_setting('is_superuser')::pg_catalog.bool then
        execute pg_catalog.format('grant %I to session_user', role_name);
      end if;
    exception when duplicate_object or unique_violation then
      null; -- Another session has just made it.
    end;
  end loop;
end

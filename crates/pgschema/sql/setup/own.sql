-- Gives the functions that an upgrade has added to the role that installed the rest, if another
-- role ran the upgrade. The event triggers run as the first role, which must be able to call them,
-- and must not lose them when the second role is dropped.
do $$
declare
  installer regrole := (select relowner from pg_class where oid = 'txferry.installed'::regclass);
  added regprocedure;
begin
  for added in
    select oid from pg_proc
    where pronamespace = 'txferry'::regnamespace
      and proowner <> installer and pg_get_userbyid(proowner) = current_user
      -- This database may also be a target, whose functions have their own owner.
      and proname !~ '^target_'
  loop
    execute format('alter function %s owner to %s', added, installer);
  end loop;
exception when insufficient_privilege then
  null; -- This role inherits the installer's rights, but may not give it objects.
end $$;

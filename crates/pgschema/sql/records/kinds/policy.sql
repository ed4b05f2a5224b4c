select
  jsonb_build_object(
    'name', o.polname,
    'keyword', 'POLICY',
    'parent', o.polrelid::int8,
    'def', jsonb_build_object(
      'kind', 'policy',
      'mode', format('AS %s FOR %s',
        case when o.polpermissive then 'PERMISSIVE' else 'RESTRICTIVE' end,
        case o.polcmd
          when 'r' then 'SELECT'
          when 'a' then 'INSERT'
          when 'w' then 'UPDATE'
          when 'd' then 'DELETE'
          else 'ALL'
        end),
      'roles', array(
        select case role when 0 then 'public' else pg_get_userbyid(role) end
        from unnest(o.polroles) role),
      'using', {{ printed("pg_get_expr(o.polqual, o.polrelid)") }},
      'check', {{ printed("pg_get_expr(o.polwithcheck, o.polrelid)") }})),
  0::oid, o.polrelid, null::int8[], null::int8[]

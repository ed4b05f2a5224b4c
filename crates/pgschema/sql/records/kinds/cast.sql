{# A cast, unless the server made it, as it does the one from a range to its multirange. -#}
select
  jsonb_build_object(
    'keyword', 'CAST',
    'suffix', types,
    'def', jsonb_build_object('kind', 'statement', 'sql', concat(
      'CREATE CAST ', types,
      case o.castmethod
        when 'b' then ' WITHOUT FUNCTION'
        when 'i' then ' WITH INOUT'
        else ' WITH FUNCTION ' || o.castfunc::regprocedure::text
      end,
      case o.castcontext when 'a' then ' AS ASSIGNMENT' when 'i' then ' AS IMPLICIT' end))),
  0::oid, {{ STANDS_ALONE }}
from format('(%s AS %s)', o.castsource::regtype, o.casttarget::regtype) types
where not exists (
  select from pg_depend where (classid, objid, deptype) = ('pg_cast'::regclass, o.oid, 'i'))

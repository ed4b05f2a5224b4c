{# Whether a publication may take every table of the schemas that the scope $1 includes, those to
   come too. Each must get a replica identity as it is made, which only a superuser's event trigger
   can give to any owner's table. And there must be no table now for which no identity works. #}
{% from "macros/identity.sql" import workable_identity %}
{% from "macros/scope.sql" import is_user_relation, matches %}
select exists (
    select from pg_event_trigger
    join pg_proc f on f.oid = evtfoid
    join pg_roles r on r.oid = f.proowner
    where evtname = 'txferry_command_ended' and rolsuper)
  and not exists (
    select from pg_attribute a join pg_class c on c.oid = a.attrelid
    where a.attgenerated = 'v' and c.relkind = 'r' and c.relpersistence = 'p'
      and {{ is_user_relation("c") }}
      and ($1::jsonb -> 'include' = '[]' or {{ matches("$1::jsonb", "include", "c.oid") }})
      and {{ workable_identity("c.oid", "c.relreplident") }} is null)

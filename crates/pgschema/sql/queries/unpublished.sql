{# The tables of the scope $2 that the publication $1 does not hold, but for a provider's. The last
   column says whether the role that installed txferry could have published the table. #}
{% from "macros/identity.sql" import workable_identity %}
{% from "macros/scope.sql" import is_in_scope, is_providers, is_published, is_user_relation %}
select c.oid, c.oid::regclass,
  pg_has_role((select nspowner from pg_namespace where nspname = 'txferry'), c.relowner, 'usage')
    and {{ workable_identity("c.oid", "c.relreplident") }} is not null
from pg_class c
where case
  when c.relkind <> 'r' or c.relpersistence <> 'p' or not {{ is_user_relation("c") }} then false
  when exists (
    select from pg_publication p where p.pubname = $1::name and {{ is_published("p", "c.oid") }})
    then false
  else {{ is_in_scope("$2::jsonb", "c.oid") }} and not {{ is_providers("c") }}
end
order by c.oid::regclass::text

{# The ways in which the publication $1 sends less than it was made to, each as a phrase. $2 says
   whether it was made to send stored generated columns. #}
{% from "macros/scope.sql" import is_published %}
select phrase
from pg_publication p, lateral (
  values
    (not pubinsert, 'it omits inserts'),
    (not pubupdate, 'it omits updates'),
    (not pubdelete, 'it omits deletes'),
    (not pubtruncate, 'it omits truncates'),
    (pubviaroot, 'it publishes partitions through their root'),
    {%- if version >= 15 %}
    (exists (select from pg_publication_rel where prpubid = p.oid and prqual is not null),
      'it has a row filter'),
    (exists (select from pg_publication_rel where prpubid = p.oid and prattrs is not null),
      'it has a column list'),
    {%- endif %}
    ($2::boolean and to_jsonb(p) ->> 'pubgencols' <> 's', 'it omits generated columns'),
    (not exists (
        select from pg_class c join pg_namespace n on n.oid = c.relnamespace
        where (nspname, relname, relpersistence) = ('txferry', 'notes', 'p')
          and {{ is_published("p", "c.oid") }}),
      'it lacks the table txferry.notes')
) ways (is_narrowed, phrase)
where p.pubname = $1::name and is_narrowed

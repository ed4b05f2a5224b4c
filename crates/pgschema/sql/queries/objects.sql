{# Each catalog that holds objects of users, with an array of their OIDs. #}
{% from "macros/ids.sql" import every_object %}
select catalog, array_agg(oid) from ({{ every_object() }}) o group by 1

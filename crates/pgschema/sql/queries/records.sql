{# The records of one kind. $1 is an array of OIDs, and $2 says whether all members of extensions
   are wanted. #}
{% with oids = "$1", all_members = "$2", prints = "true", in_trigger = false -%}
{% include "records/record.sql" %}
{%- endwith %}

{# Gives the transaction the settings under which the event triggers make records. #}
{% from "macros/settings.sql" import DEFINITION_SETTINGS %}
set local enable_seqscan = off;
{% for setting in DEFINITION_SETTINGS %}
set local {{ setting }};
{% endfor %}

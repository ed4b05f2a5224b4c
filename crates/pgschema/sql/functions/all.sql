{# The functions of the schema txferry on the source. docs/internals/triggers.md describes them.

   A function must come after all that it calls. During an upgrade the event triggers fire after
   each of these statements, and run the functions as far as they have been replaced.

   Only the functions with entry_point() or a search_path of their own are reached by users'
   statements. Nobody but their owner may call the others, which run with the rights and the
   search_path (pg_catalog, pg_temp) of an entry point or of txferry's own session. #}
{% include "functions/control_events.sql" %}
{% include "functions/pending.sql" %}
{% include "functions/ids.sql" %}
{% include "functions/publications.sql" %}
{% include "functions/identities.sql" %}
{% include "functions/scopes.sql" %}
{% include "functions/rows.sql" %}
{% include "functions/changes.sql" %}
{% include "functions/records.sql" %}
{% include "functions/extensions.sql" %}
{% include "functions/detaching.sql" %}
{% include "functions/retyped.sql" %}
{% include "functions/send_command.sql" %}
{% include "functions/resend.sql" %}
{% include "functions/event_triggers.sql" %}

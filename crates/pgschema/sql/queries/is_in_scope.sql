{# A condition on the row `c` of pg_class and the row `r` of txferry.replications, for the
   statements that are put together in Rust. #}
{% from "macros/scope.sql" import is_in_scope %}
{{ is_in_scope("r.scope", "c.oid") }}

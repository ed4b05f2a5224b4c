{# A condition on the row `c` of pg_class, for the statements that are put together in Rust. #}
{% from "macros/scope.sql" import is_user_relation %}
{{ is_user_relation("c") }}

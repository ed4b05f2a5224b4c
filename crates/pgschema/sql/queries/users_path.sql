{% from "macros/settings.sql" import users_path %}
select {{ users_path() }}

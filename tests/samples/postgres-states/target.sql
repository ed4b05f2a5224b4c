SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA txferry;
ALTER SCHEMA txferry OWNER TO postgres;
CREATE EXTENSION IF NOT EXISTS dblink WITH SCHEMA public;
COMMENT ON EXTENSION dblink IS 'connect to other PostgreSQL databases from within a database';
CREATE EXTENSION IF NOT EXISTS hstore WITH SCHEMA public;
COMMENT ON EXTENSION hstore IS 'data type for storing sets of (key, value) pairs';
CREATE EXTENSION IF NOT EXISTS unaccent WITH SCHEMA public;
COMMENT ON EXTENSION unaccent IS 'text search dictionary that removes accents';
CREATE SERVER away FOREIGN DATA WRAPPER dblink_fdw;
ALTER SERVER away OWNER TO postgres;
CREATE USER MAPPING FOR public SERVER away OPTIONS (
    "user" 'guest'
);
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.queue (
    id integer NOT NULL,
    tags public.hstore,
    query tsquery
);
ALTER TABLE public.queue OWNER TO postgres;
CREATE TABLE txferry.target_format (
    version integer NOT NULL
);
ALTER TABLE txferry.target_format OWNER TO postgres;
CREATE TABLE txferry.target_progress (
    name text NOT NULL,
    "position" bigint DEFAULT 0 NOT NULL,
    resume bigint DEFAULT 0 NOT NULL,
    last_event_id bigint DEFAULT 0 NOT NULL,
    replay_from bigint DEFAULT 1 NOT NULL,
    current_at_micros bigint DEFAULT 0 NOT NULL,
    events_read bigint DEFAULT 0 NOT NULL,
    events_nullified bigint DEFAULT 0 NOT NULL,
    decodes_cut_short bigint DEFAULT 0 NOT NULL
);
ALTER TABLE txferry.target_progress OWNER TO postgres;
CREATE TABLE txferry.target_ranges (
    name text NOT NULL,
    id bigint NOT NULL,
    first_page bigint NOT NULL,
    end_page bigint,
    bytes bigint NOT NULL
);
ALTER TABLE txferry.target_ranges OWNER TO postgres;
CREATE TABLE txferry.target_records (
    name text NOT NULL,
    id bigint NOT NULL,
    record text NOT NULL
);
ALTER TABLE txferry.target_records OWNER TO postgres;
CREATE TABLE txferry.target_replications (
    name text NOT NULL,
    setup text NOT NULL,
    copied boolean DEFAULT false NOT NULL,
    adopted boolean DEFAULT false NOT NULL,
    has_slot boolean DEFAULT true NOT NULL,
    refused text
);
ALTER TABLE txferry.target_replications OWNER TO postgres;
CREATE TABLE txferry.target_requests (
    name text NOT NULL,
    object text NOT NULL,
    ticket xid8 DEFAULT pg_current_xact_id() NOT NULL,
    failure text,
    help text
);
ALTER TABLE txferry.target_requests OWNER TO postgres;
CREATE UNLOGGED TABLE txferry.target_scratch (
    digest bytea NOT NULL
);
ALTER TABLE txferry.target_scratch OWNER TO postgres;
CREATE TABLE txferry.target_skips (
    name text NOT NULL,
    object text NOT NULL
);
ALTER TABLE txferry.target_skips OWNER TO postgres;
CREATE TABLE txferry.target_stale (
    name text NOT NULL,
    id bigint NOT NULL,
    state text DEFAULT 'wanted'::text NOT NULL,
    object text,
    cause text,
    CONSTRAINT target_stale_state_check CHECK ((state = ANY (ARRAY['wanted'::text, 'stale'::text, 'aside'::text])))
);
ALTER TABLE txferry.target_stale OWNER TO postgres;
CREATE TABLE txferry.target_txn_map (
    name text NOT NULL,
    source_txn bigint NOT NULL,
    policy text NOT NULL,
    target_txn xid8 NOT NULL,
    opened_at timestamp with time zone DEFAULT now() NOT NULL,
    bytes bigint NOT NULL
);
ALTER TABLE txferry.target_txn_map OWNER TO postgres;
COPY public.queue (id, tags, query) FROM stdin;
1	"a"=>"1"	
\.
COPY txferry.target_format (version) FROM stdin;
2
\.
COPY txferry.target_progress (name, "position", resume, last_event_id, replay_from, current_at_micros, events_read, events_nullified, decodes_cut_short) FROM stdin;
trial	43365152	43365152	17	18	1798232839788723	10	0	0
\.
COPY txferry.target_ranges (name, id, first_page, end_page, bytes) FROM stdin;
\.
COPY txferry.target_records (name, id, record) FROM stdin;
trial	17402	{"format":2,"id":17402,"keyword":"INDEX","name":"queue_pkey","schema":11231339481240,"schema_name":"public","parent":17397,"needs":[13224204321607],"def":{"kind":"index","sql":"PRIMARY KEY (\\"id\\")","constraint":"p","shape":"1/1978/t"},"stamps":[-1811745594]}
trial	5355824235336	{"format":2,"id":5355824235336,"keyword":"TYPE","name":"hstore","schema":11231339481240,"schema_name":"public","extension":13224204321607,"owner":"postgres","needs":[13224204321607,13224204321607],"clauses":[{"key":"support","set":"SET (RECEIVE = \\"public\\".\\"hstore_recv\\", SEND = \\"public\\".\\"hstore_send\\", TYPMOD_IN = NONE, TYPMOD_OUT = NONE, ANALYZE = NONE, STORAGE = extended)","inline":true}],"def":{"kind":"statement","sql":"CREATE TYPE \\"public\\".\\"hstore\\" (INTERNALLENGTH = VARIABLE, INPUT = \\"public\\".\\"hstore_in\\", OUTPUT = \\"public\\".\\"hstore_out\\", RECEIVE = \\"public\\".\\"hstore_recv\\", SEND = \\"public\\".\\"hstore_send\\", SUBSCRIPT = \\"public\\".\\"hstore_subscript_handler\\", CATEGORY = 'U', DELIMITER = ',', PREFERRED = false, COLLATABLE = false, PASSEDBYVALUE = false, ALIGNMENT = int4, STORAGE = extended)","shell":true},"stamps":[-1195335362]}
trial	5355824235420	{"format":2,"id":5355824235420,"keyword":"TYPE","name":"ghstore","schema":11231339481240,"schema_name":"public","extension":13224204321607,"owner":"postgres","needs":[13224204321607,13224204321607],"clauses":[{"key":"support","set":"SET (RECEIVE = NONE, SEND = NONE, TYPMOD_IN = NONE, TYPMOD_OUT = NONE, ANALYZE = NONE, STORAGE = plain)","inline":true}],"def":{"kind":"statement","sql":"CREATE TYPE \\"public\\".\\"ghstore\\" (INTERNALLENGTH = VARIABLE, INPUT = \\"public\\".\\"ghstore_in\\", OUTPUT = \\"public\\".\\"ghstore_out\\", CATEGORY = 'U', DELIMITER = ',', PREFERRED = false, COLLATABLE = false, PASSEDBYVALUE = false, ALIGNMENT = int4, STORAGE = plain)","shell":true},"stamps":[-1197981660]}
trial	5355824235492	{"format":2,"id":5355824235492,"keyword":"TYPE","name":"dblink_pkey_results","schema":11231339481240,"schema_name":"public","extension":13224204321735,"untouched":true,"owner":"postgres","needs":[13224204321735],"def":{"kind":"relation","relkind":"c","columns":[{"attnum":1,"name":"position","type_name":"integer","type_key":[23,-1,0],"type_storage":"p","stamps":[1759190217]},{"attnum":2,"name":"colname","type_name":"\\"text\\"","type_key":[25,-1,100],"type_storage":"x","stamps":[2080227669]}],"identity":"n"},"stamps":[1889765765]}
trial	5390183973834	{"format":2,"id":5390183973834,"keyword":"ROUTINE","name":"dblink_connect_u","suffix":"(\\"text\\")","schema":11231339481240,"schema_name":"public","extension":13224204321735,"owner":"postgres","acl":["postgres=X/postgres"],"needs":[13224204321735],"def":{"kind":"statement","sql":"CREATE OR REPLACE FUNCTION \\"public\\".\\"dblink_connect_u\\"(\\"text\\")\\n RETURNS \\"text\\"\\n LANGUAGE \\"c\\"\\n PARALLEL RESTRICTED STRICT SECURITY DEFINER\\nAS '$libdir/dblink', $function$dblink_connect$function$\\n","replaces":true},"stamps":[683961054]}
trial	5390183973835	{"format":2,"id":5390183973835,"keyword":"ROUTINE","name":"dblink_connect_u","suffix":"(\\"text\\", \\"text\\")","schema":11231339481240,"schema_name":"public","extension":13224204321735,"owner":"postgres","acl":["postgres=X/postgres"],"needs":[13224204321735],"def":{"kind":"statement","sql":"CREATE OR REPLACE FUNCTION \\"public\\".\\"dblink_connect_u\\"(\\"text\\", \\"text\\")\\n RETURNS \\"text\\"\\n LANGUAGE \\"c\\"\\n PARALLEL RESTRICTED STRICT SECURITY DEFINER\\nAS '$libdir/dblink', $function$dblink_connect$function$\\n","replaces":true},"stamps":[1063729844]}
trial	6085968675837	{"format":2,"id":6085968675837,"keyword":"SERVER","name":"away","owner":"postgres","needs":[13224204321735],"def":{"kind":"statement","sql":"CREATE SERVER \\"away\\" FOREIGN DATA WRAPPER \\"dblink_fdw\\""},"stamps":[-837407259]}
trial	6090263643134	{"format":2,"id":6090263643134,"keyword":"USER MAPPING","name":"public","parent":6085968675837,"needs":[6085968675837],"options":["user"],"def":{"kind":"user_mapping"},"stamps":[-2103230710]}
trial	11231339481240	{"format":2,"id":11231339481240,"keyword":"SCHEMA","name":"public","owner":"pg_database_owner","acl":["pg_database_owner=UC/pg_database_owner","=U/pg_database_owner"],"comment":"standard public schema","stamps":[1157504112]}
trial	11235634463632	{"format":2,"id":11235634463632,"keyword":"OPERATOR CLASS","name":"btree_hstore_ops","suffix":" USING \\"btree\\"","schema":11231339481240,"schema_name":"public","extension":13224204321607,"owner":"postgres","needs":[13224204321607,13224204321607],"def":{"kind":"statement","sql":"CREATE OPERATOR CLASS \\"public\\".\\"btree_hstore_ops\\" DEFAULT FOR TYPE \\"public\\".\\"hstore\\" USING \\"btree\\" FAMILY \\"public\\".\\"btree_hstore_ops\\" AS STORAGE \\"public\\".\\"hstore\\", FUNCTION 1 (\\"public\\".\\"hstore\\", \\"public\\".\\"hstore\\") \\"public\\".\\"hstore_cmp\\"(\\"public\\".\\"hstore\\",\\"public\\".\\"hstore\\"), OPERATOR 1 \\"public\\".#<#(\\"public\\".\\"hstore\\",\\"public\\".\\"hstore\\"), OPERATOR 2 \\"public\\".#<=#(\\"public\\".\\"hstore\\",\\"public\\".\\"hstore\\"), OPERATOR 3 \\"public\\".=(\\"public\\".\\"hstore\\",\\"public\\".\\"hstore\\"), OPERATOR 4 \\"public\\".#>=#(\\"public\\".\\"hstore\\",\\"public\\".\\"hstore\\"), OPERATOR 5 \\"public\\".#>#(\\"public\\".\\"hstore\\",\\"public\\".\\"hstore\\")"},"stamps":[-241211520]}
trial	11235634463641	{"format":2,"id":11235634463641,"keyword":"OPERATOR CLASS","name":"hash_hstore_ops","suffix":" USING \\"hash\\"","schema":11231339481240,"schema_name":"public","extension":13224204321607,"owner":"postgres","needs":[13224204321607,13224204321607],"def":{"kind":"statement","sql":"CREATE OPERATOR CLASS \\"public\\".\\"hash_hstore_ops\\" DEFAULT FOR TYPE \\"public\\".\\"hstore\\" USING \\"hash\\" FAMILY \\"public\\".\\"hash_hstore_ops\\" AS STORAGE \\"public\\".\\"hstore\\", FUNCTION 1 (\\"public\\".\\"hstore\\", \\"public\\".\\"hstore\\") \\"public\\".\\"hstore_hash\\"(\\"public\\".\\"hstore\\"), OPERATOR 1 \\"public\\".=(\\"public\\".\\"hstore\\",\\"public\\".\\"hstore\\")"},"stamps":[-1321882679]}
trial	11239929430870	{"format":2,"id":11239929430870,"keyword":"OPERATOR","name":"?","suffix":" (\\"public\\".\\"hstore\\", \\"text\\")","schema":11231339481240,"schema_name":"public","extension":13224204321607,"owner":"postgres","needs":[13224204321607,13224204321607],"clauses":[{"key":"estimates","set":"SET (RESTRICT = \\"pg_catalog\\".\\"matchingsel\\", JOIN = \\"pg_catalog\\".\\"matchingjoinsel\\")","late":true}],"def":{"kind":"statement","sql":"CREATE OPERATOR \\"public\\".? (FUNCTION = \\"public\\".\\"exist\\", LEFTARG = \\"public\\".\\"hstore\\", RIGHTARG = \\"text\\")"},"stamps":[573230994]}
trial	13224204321991	{"format":2,"id":13224204321991,"keyword":"EXTENSION","name":"unaccent","schema":11231339481240,"schema_name":"public","comment":"text search dictionary that removes accents","def":{"kind":"extension","version":"1.1"},"stamps":[-776427356]}
trial	11239929430872	{"format":2,"id":11239929430872,"keyword":"OPERATOR","name":"?|","suffix":" (\\"public\\".\\"hstore\\", \\"text\\"[])","schema":11231339481240,"schema_name":"public","extension":13224204321607,"owner":"postgres","needs":[13224204321607,13224204321607],"clauses":[{"key":"estimates","set":"SET (RESTRICT = \\"pg_catalog\\".\\"matchingsel\\", JOIN = \\"pg_catalog\\".\\"matchingjoinsel\\")","late":true}],"def":{"kind":"statement","sql":"CREATE OPERATOR \\"public\\".?| (FUNCTION = \\"public\\".\\"exists_any\\", LEFTARG = \\"public\\".\\"hstore\\", RIGHTARG = \\"text\\"[])"},"stamps":[-687313659]}
trial	11239929430874	{"format":2,"id":11239929430874,"keyword":"OPERATOR","name":"?&","suffix":" (\\"public\\".\\"hstore\\", \\"text\\"[])","schema":11231339481240,"schema_name":"public","extension":13224204321607,"owner":"postgres","needs":[13224204321607,13224204321607],"clauses":[{"key":"estimates","set":"SET (RESTRICT = \\"pg_catalog\\".\\"matchingsel\\", JOIN = \\"pg_catalog\\".\\"matchingjoinsel\\")","late":true}],"def":{"kind":"statement","sql":"CREATE OPERATOR \\"public\\".?& (FUNCTION = \\"public\\".\\"exists_all\\", LEFTARG = \\"public\\".\\"hstore\\", RIGHTARG = \\"text\\"[])"},"stamps":[848455930]}
trial	11239929430887	{"format":2,"id":11239929430887,"keyword":"OPERATOR","name":"<@","suffix":" (\\"public\\".\\"hstore\\", \\"public\\".\\"hstore\\")","schema":11231339481240,"schema_name":"public","extension":13224204321607,"owner":"postgres","needs":[13224204321607,13224204321607],"clauses":[{"key":"estimates","set":"SET (RESTRICT = \\"pg_catalog\\".\\"matchingsel\\", JOIN = \\"pg_catalog\\".\\"matchingjoinsel\\")","late":true}],"def":{"kind":"statement","sql":"CREATE OPERATOR \\"public\\".<@ (FUNCTION = \\"public\\".\\"hs_contained\\", LEFTARG = \\"public\\".\\"hstore\\", RIGHTARG = \\"public\\".\\"hstore\\", COMMUTATOR = OPERATOR(\\"public\\".@>))"},"stamps":[-233901628]}
trial	11239929430888	{"format":2,"id":11239929430888,"keyword":"OPERATOR","name":"@>","suffix":" (\\"public\\".\\"hstore\\", \\"public\\".\\"hstore\\")","schema":11231339481240,"schema_name":"public","extension":13224204321607,"owner":"postgres","needs":[13224204321607,13224204321607],"clauses":[{"key":"estimates","set":"SET (RESTRICT = \\"pg_catalog\\".\\"matchingsel\\", JOIN = \\"pg_catalog\\".\\"matchingjoinsel\\")","late":true}],"def":{"kind":"statement","sql":"CREATE OPERATOR \\"public\\".@> (FUNCTION = \\"public\\".\\"hs_contains\\", LEFTARG = \\"public\\".\\"hstore\\", RIGHTARG = \\"public\\".\\"hstore\\", COMMUTATOR = OPERATOR(\\"public\\".<@))"},"stamps":[414282217]}
trial	11239929430921	{"format":2,"id":11239929430921,"keyword":"OPERATOR","name":"<>","suffix":" (\\"public\\".\\"hstore\\", \\"public\\".\\"hstore\\")","schema":11231339481240,"schema_name":"public","extension":13224204321607,"owner":"postgres","needs":[13224204321607,13224204321607],"clauses":[{"key":"estimates","set":"SET (RESTRICT = \\"pg_catalog\\".\\"neqsel\\", JOIN = \\"pg_catalog\\".\\"neqjoinsel\\")","late":true}],"def":{"kind":"statement","sql":"CREATE OPERATOR \\"public\\".<> (FUNCTION = \\"public\\".\\"hstore_ne\\", LEFTARG = \\"public\\".\\"hstore\\", RIGHTARG = \\"public\\".\\"hstore\\", COMMUTATOR = OPERATOR(\\"public\\".<>), NEGATOR = OPERATOR(\\"public\\".=))"},"stamps":[-588681390]}
trial	11239929430922	{"format":2,"id":11239929430922,"keyword":"OPERATOR","name":"=","suffix":" (\\"public\\".\\"hstore\\", \\"public\\".\\"hstore\\")","schema":11231339481240,"schema_name":"public","extension":13224204321607,"owner":"postgres","needs":[13224204321607,13224204321607],"clauses":[{"key":"estimates","set":"SET (RESTRICT = \\"pg_catalog\\".\\"eqsel\\", JOIN = \\"pg_catalog\\".\\"eqjoinsel\\")","late":true}],"def":{"kind":"statement","sql":"CREATE OPERATOR \\"public\\".= (FUNCTION = \\"public\\".\\"hstore_eq\\", LEFTARG = \\"public\\".\\"hstore\\", RIGHTARG = \\"public\\".\\"hstore\\", COMMUTATOR = OPERATOR(\\"public\\".=), NEGATOR = OPERATOR(\\"public\\".<>), HASHES, MERGES)"},"stamps":[-1062030733]}
trial	11239929430923	{"format":2,"id":11239929430923,"keyword":"OPERATOR","name":"#>#","suffix":" (\\"public\\".\\"hstore\\", \\"public\\".\\"hstore\\")","schema":11231339481240,"schema_name":"public","extension":13224204321607,"owner":"postgres","needs":[13224204321607,13224204321607],"clauses":[{"key":"estimates","set":"SET (RESTRICT = \\"pg_catalog\\".\\"scalargtsel\\", JOIN = \\"pg_catalog\\".\\"scalargtjoinsel\\")","late":true}],"def":{"kind":"statement","sql":"CREATE OPERATOR \\"public\\".#># (FUNCTION = \\"public\\".\\"hstore_gt\\", LEFTARG = \\"public\\".\\"hstore\\", RIGHTARG = \\"public\\".\\"hstore\\", COMMUTATOR = OPERATOR(\\"public\\".#<#), NEGATOR = OPERATOR(\\"public\\".#<=#))"},"stamps":[309885734]}
trial	11239929430924	{"format":2,"id":11239929430924,"keyword":"OPERATOR","name":"#>=#","suffix":" (\\"public\\".\\"hstore\\", \\"public\\".\\"hstore\\")","schema":11231339481240,"schema_name":"public","extension":13224204321607,"owner":"postgres","needs":[13224204321607,13224204321607],"clauses":[{"key":"estimates","set":"SET (RESTRICT = \\"pg_catalog\\".\\"scalargesel\\", JOIN = \\"pg_catalog\\".\\"scalargejoinsel\\")","late":true}],"def":{"kind":"statement","sql":"CREATE OPERATOR \\"public\\".#>=# (FUNCTION = \\"public\\".\\"hstore_ge\\", LEFTARG = \\"public\\".\\"hstore\\", RIGHTARG = \\"public\\".\\"hstore\\", COMMUTATOR = OPERATOR(\\"public\\".#<=#), NEGATOR = OPERATOR(\\"public\\".#<#))"},"stamps":[2116989186]}
trial	11239929430926	{"format":2,"id":11239929430926,"keyword":"OPERATOR","name":"#<=#","suffix":" (\\"public\\".\\"hstore\\", \\"public\\".\\"hstore\\")","schema":11231339481240,"schema_name":"public","extension":13224204321607,"owner":"postgres","needs":[13224204321607,13224204321607],"clauses":[{"key":"estimates","set":"SET (RESTRICT = \\"pg_catalog\\".\\"scalarlesel\\", JOIN = \\"pg_catalog\\".\\"scalarlejoinsel\\")","late":true}],"def":{"kind":"statement","sql":"CREATE OPERATOR \\"public\\".#<=# (FUNCTION = \\"public\\".\\"hstore_le\\", LEFTARG = \\"public\\".\\"hstore\\", RIGHTARG = \\"public\\".\\"hstore\\", COMMUTATOR = OPERATOR(\\"public\\".#>=#), NEGATOR = OPERATOR(\\"public\\".#>#))"},"stamps":[718989786]}
trial	13224204321607	{"format":2,"id":13224204321607,"keyword":"EXTENSION","name":"hstore","schema":11231339481240,"schema_name":"public","comment":"data type for storing sets of (key, value) pairs","def":{"kind":"extension","version":"1.8"},"stamps":[-482082975]}
trial	13224204321735	{"format":2,"id":13224204321735,"keyword":"EXTENSION","name":"dblink","schema":11231339481240,"schema_name":"public","comment":"connect to other PostgreSQL databases from within a database","def":{"kind":"extension","version":"1.2"},"stamps":[-219149457]}
trial	17397	{"format":2,"id":17397,"keyword":"TABLE","name":"queue","schema":11231339481240,"schema_name":"public","owner":"postgres","needs":[13224204321607],"def":{"kind":"relation","relkind":"r","columns":[{"attnum":1,"name":"id","type_name":"integer","type_key":[23,-1,0],"not_null":{},"type_storage":"p","stamps":[1069051543]},{"attnum":2,"name":"tags","type_name":"\\"public\\".\\"hstore\\"","type_key":[17224,-1,0],"type_storage":"x","stamps":[-1265253135]},{"attnum":3,"name":"query","type_name":"\\"tsquery\\"","type_key":[3615,-1,0],"text_only":true,"type_storage":"p","stamps":[-656427542]}],"key":[1],"identity":"d"},"stamps":[-1937834498]}
trial	5390183974089	{"format":2,"id":5390183974089,"keyword":"ROUTINE","name":"unaccent","suffix":"(\\"text\\")","schema":11231339481240,"schema_name":"public","extension":13224204321991,"owner":"postgres","needs":[13224204321991],"def":{"kind":"statement","sql":"CREATE OR REPLACE FUNCTION \\"public\\".\\"unaccent\\"(\\"text\\")\\n RETURNS \\"text\\"\\n LANGUAGE \\"c\\"\\n IMMUTABLE PARALLEL SAFE STRICT\\nAS '$libdir/unaccent', $function$unaccent_dict$function$\\n","replaces":true},"stamps":[-181500583]}
\.
COPY txferry.target_replications (name, setup, copied, adopted, has_slot, refused) FROM stdin;
trial	{"source":"7723340087152553856/17222","source_version":15,"installed":{"triggers":true,"generated_columns":false,"notes_table":17430,"warnings":[]},"scope":{"include":[],"exclude":[]},"search_path":"\\"$user\\", public","time_zone":"Etc/UTC","roles":{"no_owner":false,"map":{}},"dump":"387f83636b840984"}	t	f	t	\N
\.
COPY txferry.target_requests (name, object, ticket, failure, help) FROM stdin;
\.
COPY txferry.target_scratch (digest) FROM stdin;
\.
COPY txferry.target_skips (name, object) FROM stdin;
trial	public.queue_tags_idx
\.
COPY txferry.target_stale (name, id, state, object, cause) FROM stdin;
trial	17404	aside	public.queue_tags_idx	public.queue_tags_idx
\.
COPY txferry.target_txn_map (name, source_txn, policy, target_txn, opened_at, bytes) FROM stdin;
\.
ALTER TABLE ONLY public.queue
    ADD CONSTRAINT queue_pkey PRIMARY KEY (id);
ALTER TABLE ONLY txferry.target_progress
    ADD CONSTRAINT target_progress_pkey PRIMARY KEY (name);
ALTER TABLE ONLY txferry.target_ranges
    ADD CONSTRAINT target_ranges_pkey PRIMARY KEY (name, id, first_page);
ALTER TABLE ONLY txferry.target_records
    ADD CONSTRAINT target_records_pkey PRIMARY KEY (name, id);
ALTER TABLE ONLY txferry.target_replications
    ADD CONSTRAINT target_replications_pkey PRIMARY KEY (name);
ALTER TABLE ONLY txferry.target_requests
    ADD CONSTRAINT target_requests_pkey PRIMARY KEY (name, object);
ALTER TABLE ONLY txferry.target_skips
    ADD CONSTRAINT target_skips_pkey PRIMARY KEY (name, object);
ALTER TABLE ONLY txferry.target_stale
    ADD CONSTRAINT target_stale_pkey PRIMARY KEY (name, id);
ALTER TABLE ONLY txferry.target_txn_map
    ADD CONSTRAINT target_txn_map_pkey PRIMARY KEY (name, source_txn);
GRANT USAGE ON SCHEMA txferry TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_format TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_progress TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_ranges TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_records TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_replications TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_requests TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_scratch TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_skips TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_stale TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_txn_map TO pg_database_owner;

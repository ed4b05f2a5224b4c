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
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.numbers (
    id integer NOT NULL
);
ALTER TABLE public.numbers OWNER TO postgres;
CREATE TABLE public.words (
    id text NOT NULL,
    n integer
);
ALTER TABLE public.words OWNER TO postgres;
CREATE TABLE txferry.target_format (
    version integer NOT NULL
);
ALTER TABLE ONLY txferry.target_format REPLICA IDENTITY FULL;
ALTER TABLE txferry.target_format OWNER TO postgres;
CREATE TABLE txferry.target_lanes (
    name text NOT NULL,
    lane integer NOT NULL,
    lane_end text NOT NULL
);
ALTER TABLE txferry.target_lanes OWNER TO postgres;
CREATE TABLE txferry.target_progress (
    name text NOT NULL,
    "position" bigint DEFAULT 0 NOT NULL,
    resume bigint DEFAULT 0 NOT NULL,
    last_event_id bigint DEFAULT 0 NOT NULL,
    replay_from bigint DEFAULT 1 NOT NULL,
    current_at_micros bigint DEFAULT 0 NOT NULL,
    events_read bigint DEFAULT 0 NOT NULL,
    events_nullified bigint DEFAULT 0 NOT NULL,
    decodes_cut_short bigint DEFAULT 0 NOT NULL,
    last_commit bigint DEFAULT 0 NOT NULL,
    last_commit_micros bigint DEFAULT 0 NOT NULL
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
    refused text,
    halt text,
    cutover text,
    reversal text,
    CONSTRAINT target_replications_reversal_check CHECK ((reversal = ANY (ARRAY['begun'::text, 'done'::text])))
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
CREATE TABLE txferry.target_roles (
    name text NOT NULL,
    role oid NOT NULL,
    role_name text NOT NULL,
    origin text
);
ALTER TABLE txferry.target_roles OWNER TO postgres;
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
CREATE TABLE txferry.target_stamps (
    name text NOT NULL,
    id bigint NOT NULL,
    stamp bigint NOT NULL
);
ALTER TABLE txferry.target_stamps OWNER TO postgres;
CREATE TABLE txferry.target_txn_map (
    name text NOT NULL,
    source_txn bigint NOT NULL,
    policy text NOT NULL,
    target_txn xid8 NOT NULL,
    opened_at timestamp with time zone DEFAULT now() NOT NULL,
    bytes bigint NOT NULL
);
ALTER TABLE txferry.target_txn_map OWNER TO postgres;
COPY public.numbers (id) FROM stdin;
1
4
9
12
14
17
20
22
25
30
33
35
38
\.
COPY public.words (id, n) FROM stdin;
word 1	0
word 2	0
word 3	0
word 4	0
word 7	0
word 8	0
word 9	0
word 11	0
word 12	0
word 14	0
word 15	0
word 16	0
word 17	0
word 18	0
word 20	0
word 5	100
word 6	100
word 10	100
word 13	100
word 19	100
\.
COPY txferry.target_format (version) FROM stdin;
4
\.
COPY txferry.target_lanes (name, lane, lane_end) FROM stdin;
trial	1	{"lane":1,"lanes":3,"until":23757104,"whole":[],"split":[16384,16389]}
\.
COPY txferry.target_progress (name, "position", resume, last_event_id, replay_from, current_at_micros, events_read, events_nullified, decodes_cut_short, last_commit, last_commit_micros) FROM stdin;
trial	23565568	23565568	3	4	1798691884562942	0	0	0	23757104	1798691885180063
\.
COPY txferry.target_ranges (name, id, first_page, end_page, bytes) FROM stdin;
\.
COPY txferry.target_records (name, id, record) FROM stdin;
trial	16384	{"format":2,"id":16384,"keyword":"TABLE","name":"numbers","schema":11231339481240,"schema_name":"public","owner":"postgres","def":{"kind":"relation","relkind":"r","columns":[{"attnum":1,"name":"id","type_name":"integer","type_key":[23,-1,0],"not_null":{},"type_storage":"p","stamps":[124663449]}],"key":[1],"identity":"d"},"stamps":[1327209133]}
trial	16387	{"format":2,"id":16387,"keyword":"INDEX","name":"numbers_pkey","schema":11231339481240,"schema_name":"public","parent":16384,"needs":[16384],"def":{"kind":"index","sql":"PRIMARY KEY (\\"id\\")","constraint":"p","shape":"1/1978/t"},"stamps":[-1507199141]}
trial	16389	{"format":2,"id":16389,"keyword":"TABLE","name":"words","schema":11231339481240,"schema_name":"public","owner":"postgres","def":{"kind":"relation","relkind":"r","columns":[{"attnum":1,"name":"id","type_name":"\\"text\\"","type_key":[25,-1,100],"not_null":{},"type_storage":"x","stamps":[-322459311]},{"attnum":2,"name":"n","type_name":"integer","type_key":[23,-1,0],"type_storage":"p","stamps":[740251346]}],"key":[1],"identity":"d"},"stamps":[-931876265]}
trial	16394	{"format":2,"id":16394,"keyword":"INDEX","name":"words_pkey","schema":11231339481240,"schema_name":"public","parent":16389,"needs":[16389],"def":{"kind":"index","sql":"PRIMARY KEY (\\"id\\")","constraint":"p","shape":"1/3126/t"},"stamps":[-212764630]}
trial	11231339481240	{"format":2,"id":11231339481240,"keyword":"SCHEMA","name":"public","owner":"pg_database_owner","acl":["pg_database_owner=UC/pg_database_owner","=U/pg_database_owner"],"comment":"standard public schema","stamps":[1157504112]}
\.
COPY txferry.target_replications (name, setup, copied, adopted, has_slot, refused, halt, cutover, reversal) FROM stdin;
trial	{"source":"7725322796956710857/5","source_version":15,"installed":{"triggers":true,"generated_columns":false,"notes_table":16419,"warnings":[]},"scope":{"include":[],"exclude":[]},"search_path":"\\"$user\\", public","time_zone":"Etc/UTC","roles":{"no_owner":false,"map":{}},"dump":null,"incarnation":{"started_at":1798691880592578,"timeline":1},"seal":"16665:729 16666:730 16667:731 16668:732/published"}	t	f	t	\N	\N	\N	\N
\.
COPY txferry.target_requests (name, object, ticket, failure, help) FROM stdin;
\.
COPY txferry.target_roles (name, role, role_name, origin) FROM stdin;
\.
COPY txferry.target_scratch (digest) FROM stdin;
\.
COPY txferry.target_skips (name, object) FROM stdin;
\.
COPY txferry.target_stale (name, id, state, object, cause) FROM stdin;
\.
COPY txferry.target_stamps (name, id, stamp) FROM stdin;
\.
COPY txferry.target_txn_map (name, source_txn, policy, target_txn, opened_at, bytes) FROM stdin;
\.
ALTER TABLE ONLY public.numbers
    ADD CONSTRAINT numbers_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.words
    ADD CONSTRAINT words_pkey PRIMARY KEY (id);
ALTER TABLE ONLY txferry.target_lanes
    ADD CONSTRAINT target_lanes_pkey PRIMARY KEY (name, lane);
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
ALTER TABLE ONLY txferry.target_roles
    ADD CONSTRAINT target_roles_pkey PRIMARY KEY (name, role);
ALTER TABLE ONLY txferry.target_skips
    ADD CONSTRAINT target_skips_pkey PRIMARY KEY (name, object);
ALTER TABLE ONLY txferry.target_stale
    ADD CONSTRAINT target_stale_pkey PRIMARY KEY (name, id);
ALTER TABLE ONLY txferry.target_stamps
    ADD CONSTRAINT target_stamps_pkey PRIMARY KEY (name, id);
ALTER TABLE ONLY txferry.target_txn_map
    ADD CONSTRAINT target_txn_map_pkey PRIMARY KEY (name, source_txn);
GRANT USAGE ON SCHEMA txferry TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_format TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_lanes TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_progress TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_ranges TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_records TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_replications TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_requests TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_roles TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_scratch TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_skips TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_stale TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_stamps TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_txn_map TO pg_database_owner;

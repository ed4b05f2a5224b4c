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
CREATE TABLE public.orders (
    id integer NOT NULL,
    note text,
    price numeric DEFAULT 1.5
);
ALTER TABLE public.orders OWNER TO postgres;
CREATE SEQUENCE public.orders_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER TABLE public.orders_id_seq OWNER TO postgres;
ALTER SEQUENCE public.orders_id_seq OWNED BY public.orders.id;
CREATE TABLE txferry.target_format (
    version integer NOT NULL
);
ALTER TABLE ONLY txferry.target_format REPLICA IDENTITY FULL;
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
    cutover text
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
ALTER TABLE ONLY public.orders ALTER COLUMN id SET DEFAULT nextval('public.orders_id_seq'::regclass);
COPY public.orders (id, note, price) FROM stdin;
2	second	1.5
1	changed	1.5
\.
COPY txferry.target_format (version) FROM stdin;
3
\.
COPY txferry.target_progress (name, "position", resume, last_event_id, replay_from, current_at_micros, events_read, events_nullified, decodes_cut_short, last_commit, last_commit_micros) FROM stdin;
trial	27334408	27334408	22	23	1798599137737903	14	1	0	27334344	1798599137660283
\.
COPY txferry.target_ranges (name, id, first_page, end_page, bytes) FROM stdin;
\.
COPY txferry.target_records (name, id, record) FROM stdin;
trial	16385	{"format":2,"id":16385,"keyword":"SEQUENCE","name":"orders_id_seq","schema":11231339481240,"schema_name":"public","owner":"postgres","def":{"kind":"sequence","type_name":"integer","parameters":"INCREMENT 1 MINVALUE 1 MAXVALUE 2147483647 START 1 CACHE 1 NO CYCLE","owned_by":[16386,1]},"stamps":[-132804560]}
trial	16392	{"format":2,"id":16392,"keyword":"INDEX","name":"orders_pkey","schema":11231339481240,"schema_name":"public","parent":16386,"needs":[16386],"def":{"kind":"index","sql":"PRIMARY KEY (\\"id\\")","constraint":"p","shape":"1/1978/t"},"stamps":[-931876265]}
trial	11231339481240	{"format":2,"id":11231339481240,"keyword":"SCHEMA","name":"public","owner":"pg_database_owner","acl":["pg_database_owner=UC/pg_database_owner","=U/pg_database_owner"],"comment":"standard public schema","stamps":[1157504112]}
trial	16386	{"format":2,"id":16386,"keyword":"TABLE","name":"orders","schema":11231339481240,"schema_name":"public","owner":"postgres","uses":[16385],"def":{"kind":"relation","relkind":"r","columns":[{"attnum":1,"name":"id","type_name":"integer","type_key":[23,-1,0],"expression":"\\"nextval\\"('\\"public\\".\\"orders_id_seq\\"'::\\"regclass\\")","expression_oid":16389,"not_null":{},"type_storage":"p","stamps":[915461038]},{"attnum":2,"name":"note","type_name":"\\"text\\"","type_key":[25,-1,100],"type_storage":"x","stamps":[1045375218]},{"attnum":3,"name":"price","type_name":"numeric","type_key":[1700,-1,0],"expression":"1.5","expression_oid":16662,"missing":"1.5","type_storage":"m","stamps":[2004105625]}],"key":[1],"identity":"d"},"stamps":[667197307,-357177130]}
\.
COPY txferry.target_replications (name, setup, copied, adopted, has_slot, refused, halt, cutover) FROM stdin;
trial	{"source":"7724924456115795098/16384","source_version":15,"installed":{"triggers":true,"generated_columns":false,"notes_table":16422,"warnings":[]},"scope":{"include":[],"exclude":[{"db":"public","table":"secrets"}]},"search_path":"\\"$user\\", public","time_zone":"Etc/UTC","roles":{"no_owner":false,"map":{}},"dump":"6f8eb5c819fd81d8","policy_is_locked":true,"incarnation":{"started_at":1798599134660314,"timeline":1},"seal":"16654:731 16655:732 16656:733 16657:734/published"}	t	f	t	\N	\N	\N
\.
COPY txferry.target_requests (name, object, ticket, failure, help) FROM stdin;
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
SELECT pg_catalog.setval('public.orders_id_seq', 2, true);
ALTER TABLE ONLY public.orders
    ADD CONSTRAINT orders_pkey PRIMARY KEY (id);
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
ALTER TABLE ONLY txferry.target_stamps
    ADD CONSTRAINT target_stamps_pkey PRIMARY KEY (name, id);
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
GRANT SELECT ON TABLE txferry.target_stamps TO pg_database_owner;
GRANT SELECT ON TABLE txferry.target_txn_map TO pg_database_owner;

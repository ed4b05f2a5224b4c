create table numbers (id int primary key);
create table words (id text primary key, n int);
insert into words select 'word ' || g, 0 from generate_series(1, 20) g;
-- dump
insert into numbers select generate_series(1, 40);
do $$ begin for i in 1..100 loop update words set n = n + 1; end loop; end $$;
-- run --apply-jobs 3, killed when one lane has committed; then dump

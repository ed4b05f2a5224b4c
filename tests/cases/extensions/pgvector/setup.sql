-- on newest
create extension vector;
create table item (id int primary key, embedding vector(3), half halfvec(3), sparse sparsevec(5));
create index on item using hnsw (embedding vector_cosine_ops) with (m = 8);
insert into item select g, array[g, 1, 2]::vector, array[g, 1, 2]::halfvec, '{1:1,3:2}/5' from generate_series(1, 50) g;

-- unrestorable
-- modes batch
create extension unaccent;
-- A common way to index without accents changes one of the extension's own functions.
alter function unaccent(text) immutable;
create table word (spelling text);
create index on word (unaccent(spelling));

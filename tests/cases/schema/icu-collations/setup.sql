-- needs ICU
-- From 15 to 18 this locale prints differently, and `verify` must not take that for a difference.
create collation numbers (provider = icu, locale = '@colNumeric=yes');
create collation folded (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
create table essay (id int primary key, title text collate folded);
insert into essay values (1, 'A');

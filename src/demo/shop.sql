create table customers (id int primary key, name text not null);
create table stock (item int primary key, on_hand int not null);
create table orders (
    id bigserial primary key,
    customer int references customers,
    item int references stock,
    note text
);
create table carts (customer int primary key, item int not null);

insert into customers select n, 'customer ' || n from generate_series(1, 10000) as n;
insert into stock select n, 1000 from generate_series(1, 50) as n;

-- One transaction for each shopper: a cart that comes and goes, an order, and a count that keeps
-- changing. Every tenth shopper backs out.
create procedure shop(shoppers int) language plpgsql as $$
begin
    for n in 1..shoppers loop
        insert into carts values (n, 1 + n % 50);
        update carts set item = 1 + n * 7 % 50 where customer = n;
        insert into orders (customer, item) select customer, item from carts where customer = n;
        update stock set on_hand = on_hand - 1 where item = 1 + n * 7 % 50;
        delete from carts where customer = n;
        if n % 10 = 0 then rollback; else commit; end if;
    end loop;
end $$;

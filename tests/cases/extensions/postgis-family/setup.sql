-- modes dump
-- never skipped: a new column needs a row of a skipped table, and rows come after the schema.
create extension postgis;
create extension postgis_topology;
create extension postgis_raster;
insert into spatial_ref_sys values (990001, 'own', 990001, null, '+proj=longlat +ellps=bessel +no_defs');
update spatial_ref_sys set proj4text = proj4text || ' +own' where srid = 2000;
create table plot (id serial primary key, shape geometry(polygon, 4326), seen geography(point), odd geometry(point, 990001));
create index on plot using gist (shape);
insert into plot (shape, seen, odd) values (st_makeenvelope(0, 0, 1, 1, 4326), 'point(1 2)', 'srid=990001;point(3 4)');
create table survey (id int primary key, spot geography(point, 990001), free geography);
insert into survey values (1, 'srid=990001;point(1 2)', 'srid=990001;point(3 4)');
create table trace (line geometry, box box2d);
insert into trace values ('linestring(0 0, 1 1)', 'box(0 0,1 1)'), ('linestring(1 1, 0 0)', 'box(0 0,1 1)');
select topology.createtopology('land', 4326);
create table parcel (id int primary key);
select topology.addtopogeometrycolumn('land', 'public', 'parcel', 'outline', 'POLYGON');
insert into parcel values (1, topology.totopogeom(st_makeenvelope(0, 0, 2, 2, 4326), 'land', 1));

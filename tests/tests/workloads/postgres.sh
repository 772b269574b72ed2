# shellcheck shell=bash
# PostgreSQL keeps its committed rows through a restart of its container.
sql() { nerdctl exec --user postgres box psql -qAtc "$1"; }
start 'exec pg_ctlcluster --foreground 17 main start' --stop-signal INT
await sql 'select 1'
sql 'create table t as select generate_series(1, 10000) n; create index on t (n)'
sql 'select sum(n) from t'
#> 50005000
quietly restart -t 60 box
await sql 'select 1'
sql 'select n from t where n = 7'
#> 7

-- What a production stand has beside workload.sql, made anew before each run.
SET client_min_messages = warning;
DROP TABLE IF EXISTS lab_pages, lab_scratch, lab_clock;

-- 4,000 pages with three rows each. Being nearly empty, they make short full-page images.
-- Committed updates take the even ids and poison the odd ones: the same pages, but no waiting.
CREATE TABLE lab_pages (id int PRIMARY KEY, value bigint NOT NULL, pad text NOT NULL)
    WITH (fillfactor = 10) TABLESPACE lab_space;
INSERT INTO lab_pages SELECT id, 0, repeat('x', 150) FROM generate_series(0, 11999) id;
CREATE UNLOGGED TABLE lab_scratch (id int PRIMARY KEY, value bigint NOT NULL);
CREATE TABLE lab_clock AS SELECT clock_timestamp() at;

CREATE OR REPLACE FUNCTION lab_some_ids(how_many int, parity int) RETURNS int[] LANGUAGE sql AS $$
    SELECT array_agg(2 * floor(random() * 6000)::int + parity) FROM generate_series(1, how_many)
$$;

-- It adds, so that a poisoned row stays poisoned.
CREATE OR REPLACE FUNCTION lab_update(how_many int) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE ids int[] := lab_some_ids(how_many, 0);
BEGIN
    IF pg_is_in_recovery() THEN RETURN false; END IF;
    UPDATE lab_pages SET value = value + 1 WHERE id = ANY (ids);
    INSERT INTO lab_scratch VALUES (ids[1] % 1000, 1)
        ON CONFLICT (id) DO UPDATE SET value = lab_scratch.value + 1;
    RETURN true;
END $$;

-- No path through it commits. Its rows show only if a page outlives its timeline, and the next
-- timeline commits another transaction under the same id.
CREATE OR REPLACE PROCEDURE lab_poison(how_many int, seconds float) LANGUAGE plpgsql AS $$
DECLARE ids int[] := lab_some_ids(how_many, 1);
BEGIN
    IF pg_is_in_recovery() THEN RETURN; END IF;
    UPDATE lab_pages SET value = -1 WHERE id = ANY (ids);
    PERFORM pg_sleep(seconds);
    ROLLBACK;
END $$;

CREATE OR REPLACE FUNCTION lab_poisoned() RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT count(*) FROM lab_pages WHERE value < 0
$$;

-- WAL that costs nothing to replay or to compress, and a clock for the delayed standby to read.
CREATE OR REPLACE FUNCTION lab_tick(bytes int) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF pg_is_in_recovery() THEN RETURN false; END IF;
    PERFORM pg_logical_emit_message(false, 'lab', repeat('x', bytes));
    UPDATE lab_clock SET at = clock_timestamp();
    RETURN true;
END $$;

-- The newest tick that this node shows, its age, and whether a clone or a rewind may have brought
-- it: those replay without delay up to their own end. Both leave a backup_label, which recovery
-- renames when it begins. File times are whole seconds.
CREATE OR REPLACE FUNCTION lab_age() RETURNS json LANGUAGE sql AS $$
    SELECT json_build_array(at, extract(epoch FROM clock_timestamp() - at),
        coalesce(at <= (pg_stat_file('backup_label.old', true)).change + interval '1 s', false))
    FROM lab_clock
$$;

-- Holds a snapshot, which stops a standby's replay at the first clean-up of rows.
CREATE OR REPLACE FUNCTION lab_report(seconds float) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT pg_is_in_recovery() THEN RETURN false; END IF;
    PERFORM sum(value), pg_sleep(seconds) FROM lab_pages;
    RETURN true;
EXCEPTION WHEN query_canceled THEN RETURN false;
END $$;

-- Why a commit made now might wait for nobody; null if there is a standby to wait for.
CREATE OR REPLACE FUNCTION lab_unguarded() RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('synchronous_standby_names') = '' THEN RETURN 'no names'; END IF;
    PERFORM FROM pg_stat_get_wal_senders() WHERE sync_priority > 0;
    RETURN CASE WHEN NOT FOUND THEN 'no standby' END;
END $$;

-- lab_write, with what held just before the commit and a position before the commit's record.
CREATE OR REPLACE FUNCTION lab_watched_write(id bigint) RETURNS json LANGUAGE plpgsql AS $$
DECLARE xid bigint := lab_write(id);
BEGIN
    IF xid = 0 THEN RETURN '[0, null, null]'; END IF;
    RETURN json_build_array(xid, lab_unguarded(), pg_current_wal_insert_lsn());
END $$;

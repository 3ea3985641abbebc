-- The tables of the lab's clients, emptied before each run.
SET client_min_messages = warning;
CREATE EXTENSION IF NOT EXISTS amcheck;
CREATE TABLE IF NOT EXISTS lab_writes (id bigint PRIMARY KEY);
CREATE TABLE IF NOT EXISTS lab_probes (node text, at timestamptz DEFAULT now());
CREATE TABLE IF NOT EXISTS lab_accounts (id int PRIMARY KEY, balance bigint NOT NULL);
CREATE TABLE IF NOT EXISTS lab_counter (value bigint NOT NULL);
TRUNCATE lab_writes, lab_probes, lab_accounts, lab_counter;
INSERT INTO lab_accounts SELECT id, 100 FROM generate_series(1, 10) id;
INSERT INTO lab_counter VALUES (0);

-- Each returns 0 or false on a standby, where an error would flood the log.
CREATE OR REPLACE FUNCTION lab_write(id bigint) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    IF pg_is_in_recovery() THEN RETURN 0; END IF;
    INSERT INTO lab_writes VALUES (id);
    RETURN txid_current();
END $$;

CREATE OR REPLACE FUNCTION lab_probe(node text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF pg_is_in_recovery() THEN RETURN false; END IF;
    INSERT INTO lab_probes VALUES (node);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION lab_transfer(payer int, payee int, amount int) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF pg_is_in_recovery() THEN RETURN false; END IF;
    UPDATE lab_counter SET value = value + 1;
    UPDATE lab_accounts SET balance = balance - amount WHERE id = payer;
    UPDATE lab_accounts SET balance = balance + amount WHERE id = payee;
    RETURN true;
END $$;

-- A count and a hash of the rows of every logged table. STABLE gives them all one snapshot.
CREATE OR REPLACE FUNCTION lab_digests() RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    relation regclass;
    digest text;
    digests jsonb := '{}';
BEGIN
    FOR relation IN SELECT oid FROM pg_class
                    WHERE relkind = 'r' AND relpersistence = 'p' AND oid >= 16384 LOOP
        EXECUTE format('SELECT concat(count(*), '':'', sum(hashtextextended((t.*)::text, 0)))'
                       ' FROM ONLY %s t', relation) INTO digest;
        digests := digests || jsonb_build_object(relation, digest);
    END LOOP;
    RETURN digests;
END $$;

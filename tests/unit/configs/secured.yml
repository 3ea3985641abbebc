# A node with TLS everywhere, a backup tool and hooks.
scope: billing
name: db-a
namespace: pg//prod

log: {level: debug, dir: /var/log/ha, file_num: 2, loggers: {aiohttp: warning}}

etcd3:
  hosts: [127.0.1.1, "127.0.1.2:12379", "[::1]:2379"]
  protocol: https
  cacert: /tls/etcd-ca.pem
  username: billing
  password: s3cret-etcd

restapi:
  listen: 0.0.0.0:8008
  connect_address: 127.0.2.1:8008
  certfile: /tls/rest.pem
  keyfile: /tls/rest.key
  keyfile_password: s3cret-key
  cafile: /tls/ca.pem
  verify_client: optional
  allowlist: [127.0.2.0/24, ops.invalid]
  http_extra_headers: {X-Frame-Options: DENY}
  https_extra_headers: {Strict-Transport-Security: max-age=600}
  authentication: {username: ops, password: s3cret-rest}

ctl:
  certfile: /tls/client.pem

bootstrap:
  method: from_backup
  from_backup:
    command: restore-it --from '/srv/my backups'
    keep_existing_recovery_conf: true
    set: weekly
    recovery_conf: {recovery_target_name: before_upgrade, recovery_target_action: promote}
  post_init: /usr/local/bin/create-users
  dcs:
    ttl: 40
    master_start_timeout: 60
    slots:
      archiver:
      events: {type: logical, database: billing, plugin: pgoutput}
    ignore_slots:
      - {type: logical, plugin: wal2json}
    postgresql:
      parameters:
        max_connections: 250
        wal_keep_segments: 32
        work_mem: 4MB
        jit: off
        archive_command: PGPASSWORD=s3cret-archive ship %p

postgresql:
  listen: 127.0.2.1,127.0.0.1:5433
  data_dir: /srv/billing
  use_unix_socket: true
  authentication:
    superuser: {username: postgres, password: s3cret-super}
    replication:
      username: standby
      password: s3cret-standby
      sslmode: verify-full
      sslpassword: s3cret-ssl
  parameters:
    work_mem: 16MB
  pg_hba:
    - local all all peer
    - hostssl all all 127.0.2.0/24 ldap ldapbindpasswd=s3cret-ldap
  recovery_conf:
    restore_command: fetch %f %p
  callbacks:
    on_role_change: notify --url https://ops:s3cret-hook@ops.invalid/
  create_replica_methods: [backup_tool, basebackup]
  backup_tool: {command: backup-tool restore, keep_data: true, no_master: 1, retries: 2}
  basebackup: [verbose, max-rate: 50M]

watchdog:
  safety_margin: -1

tags: {failover_priority: 3, nosync: true, clonefrom: false, rack: r7}

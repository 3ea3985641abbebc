scope: demo
name: one
etcd3:
  host: 127.0.0.1
restapi:
  listen: 127.0.0.1:8008
postgresql:
  listen: 127.0.0.1
  data_dir: /srv/demo
  authentication:
    superuser:
      username: postgres
    replication:
      username: standby
      password: s3cret

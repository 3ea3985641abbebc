"""The cluster's shared state in etcd."""

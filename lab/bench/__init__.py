"""The benchmark: client outage, calm under noise, and cost, beside Patroni."""

"""Everything that touches PostgreSQL: its files, its programs and its sessions."""

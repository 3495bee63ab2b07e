"""`matmill bench`: workloads, peers, measurement and reports."""

# Copy read.token and ca.crt from `opprofd credentials` beside this file, and list your nodes.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: opprofd
    scheme: https
    honor_labels: true  # `pod` and `container` name the profiled job, not the daemon
    authorization:
      credentials_file: read.token
    tls_config:
      ca_file: ca.crt
    static_configs:
      - targets: ["node1:7879", "node2:7879"]

# Copy read.token and ca.crt from `opprofd credentials` beside this file, and list your hosts.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: opprofd  # each node's `opprofd serve --metrics`
    scheme: https
    honor_labels: true  # `pod`, `namespace` and `container` name the profiled job, not the daemon
    authorization:
      credentials_file: read.token
    tls_config:
      ca_file: ca.crt
    static_configs:
      - targets: ["node1:7879", "node2:7879"]
  - job_name: opprofd-verdicts  # the one `opprofd top --metrics`
    scheme: https
    honor_labels: true
    authorization:
      credentials_file: read.token
    tls_config:
      ca_file: ca.crt
    static_configs:
      - targets: ["node1:9465"]

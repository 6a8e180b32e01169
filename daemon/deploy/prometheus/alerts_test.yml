rule_files: [alerts.yml]
group_eval_order: [training-jobs, opprofd]
tests:
  - name: A hang is one alert, while its culprit changes and while the verdict is briefly missing
    interval: 1m
    input_series:
      - {series: 'opprofd_job_verdict{training_job="4711",user="alice",outcome="hung"}', values: 0 0 stale _x3 0 stale _x2 0x10}
      - {series: 'opprofd_job_verdict{training_job="4711",user="alice",outcome="hung",kind="hang"}', values: _x2 1 1 1 stale}
      - series: 'opprofd_job_verdict{training_job="4711",user="alice",outcome="hung",kind="hang",rank="9",host="n2",pod="w-1"}'
        values: _x5 1 stale 1 1 1 stale
      - {series: 'opprofd_job_verdict{training_job="4711",user="bob",outcome="hung",kind="hang",rank="0",host="n1"}', values: _ 1 stale}
      - {series: 'opprofd_verdict{host="n1",training_job="4711",user="alice",outcome="hung"}', values: 1x20}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertname="TrainingJobHung",alertstate="firing"}[20m])
        eval_time: 19m
        exp_samples:
          - {labels: '{alertname="TrainingJobHung",alertstate="firing",severity="critical",training_job="4711",user="alice"}', value: 9}
    alert_rule_test:
      - {eval_time: 3m, alertname: TrainingJobHung, exp_alerts: []}
      - eval_time: 4m
        alertname: TrainingJobHung
        exp_alerts:
          - exp_labels: &hung {severity: critical, training_job: "4711", user: alice}
            exp_annotations:
              summary: &still "Job 4711 of alice stands still. `opprofd dump --job alice/4711` shows where."
              culprit: no single rank
      - eval_time: 6m
        alertname: TrainingJobHung
        exp_alerts: [{exp_labels: *hung, exp_annotations: {summary: *still, culprit: "rank 9 on n2, in pod w-1"}}]
      - {eval_time: 13m, alertname: TrainingJobHung, exp_alerts: []}

  - name: A bottleneck is one alert, whatever its kind and culprit, and gives way to a hang
    interval: 1m
    input_series:
      - {series: 'opprofd_job_finding_share_ratio{training_job="ml/\"a\"",user="alice",kind="straggler"}', values: 0.6x4 stale 0.6x5 stale}
      - {series: 'opprofd_job_finding_share_ratio{training_job="ml/\"a\"",user="alice",kind="communication"}', values: _x12 0.6x3 stale}
      - {series: 'opprofd_job_finding_share_ratio{training_job="ml/\"a\"",user="alice",kind="hang"}', values: _x16 1x20}
      - {series: 'opprofd_job_finding_share_ratio{training_job="4712",user="bob",kind="gc"}', values: 0.1x30}
      - series: 'opprofd_job_verdict{training_job="ml/\"a\"",user="alice",outcome="finding",kind="straggler",rank="3",host="n1"}'
        values: 1x4 stale 1x5 stale
      - {series: 'opprofd_job_verdict{training_job="ml/\"a\"",user="alice",outcome="finding",kind="communication"}', values: _x12 1x3 stale}
      - {series: 'opprofd_job_verdict{training_job="ml/\"a\"",user="alice",outcome="hung",kind="hang"}', values: _x16 1x20}
    promql_expr_test:
      - expr: min_over_time((count(ALERTS{alertstate="firing",training_job!=""}) or vector(0))[20m:1m])
        eval_time: 30m
        exp_samples: [{labels: "{}", value: 1}]
      - expr: max_over_time(count(ALERTS{alertstate="firing",training_job!=""})[30m:1m])
        eval_time: 30m
        exp_samples: [{labels: "{}", value: 1}]
    alert_rule_test:
      - {eval_time: 9m, alertname: TrainingJobBottleneck, exp_alerts: []}
      - eval_time: 10m
        alertname: TrainingJobBottleneck
        exp_alerts:
          - exp_labels: &slow {severity: warning, training_job: 'ml/"a"', user: alice}
            exp_annotations:
              summary: &loses 'Job ml/"a" of alice loses 60% of its time. `opprofd diagnose --job alice/ml/"a"` says why.'
              kind: straggler
              culprit: rank 3 on n1
      - eval_time: 12m
        alertname: TrainingJobBottleneck
        exp_alerts: [{exp_labels: *slow, exp_annotations: {summary: *loses, kind: communication, culprit: no single rank}}]
      - {eval_time: 18m, alertname: TrainingJobBottleneck, exp_alerts: []}

  - name: A fault fires once for its GPU, also if it came before the first scrape and ended the job
    interval: 1m
    input_series:
      - {series: 'opprofd_gpu_faults_total{host="n1",gpu="GPU-1",rank="0"}', values: 0x10 1x30}
      - {series: 'opprofd_gpu_faults_total{host="n1",gpu="GPU-1",rank="1"}', values: 0x10 1x30}
      - {series: 'opprofd_gpu_lost{host="n1",gpu="GPU-1",rank="0"}', values: 0x40}
      - {series: 'opprofd_gpu_xid_errors_total{host="n2",gpu="GPU-2"}', values: 0x10 1x10}
      - {series: 'opprofd_gpu_faults_total{host="n3",gpu="GPU-3"}', values: _x11 1x4 stale}
      - {series: 'opprofd_gpu_lost{host="n4",gpu="GPU-4"}', values: _x11 1x4 stale}
    alert_rule_test:
      - {eval_time: 9m, alertname: GpuFault, exp_alerts: []}
      - eval_time: 18m
        alertname: GpuFault
        exp_alerts:
          - exp_labels: {severity: critical, host: n1, gpu: GPU-1}
            exp_annotations: {summary: "GPU-1 on n1 raised an XID error or is lost."}
          - exp_labels: {severity: critical, host: n3, gpu: GPU-3}
            exp_annotations: {summary: "GPU-3 on n3 raised an XID error or is lost."}
          - exp_labels: {severity: critical, host: n4, gpu: GPU-4}
            exp_annotations: {summary: "GPU-4 on n4 raised an XID error or is lost."}
      - {eval_time: 25m, alertname: GpuFault, exp_alerts: []}

  - name: A node that is down is told once, and verdicts that are missing for another reason are told too
    interval: 1m
    input_series:
      - {series: 'up{job="opprofd",instance="n3:7879"}', values: 1 0x9 1x40}
      - {series: 'opprofd_daemon_up{address="n1:7878"}', values: 1x30 stale}
      - {series: 'opprofd_daemon_up{address="n3:7878"}', values: 1 0x19 1x9 stale}
    alert_rule_test:
      - eval_time: 8m
        alertname: OpprofdDown
        exp_alerts:
          - exp_labels: {severity: warning, job: opprofd, instance: "n3:7879"}
            exp_annotations: {summary: "The daemon at n3:7879 does not answer."}
      - {eval_time: 8m, alertname: OpprofdVerdictsDown, exp_alerts: []}
      - eval_time: 18m
        alertname: OpprofdVerdictsDown
        exp_alerts: &no_verdicts
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The process that serves the job verdicts (top --metrics) is down or lacks some daemons, so jobs may raise no alerts. See its log."}
      - {eval_time: 28m, alertname: OpprofdVerdictsDown, exp_alerts: []}
      - {eval_time: 38m, alertname: OpprofdVerdictsDown, exp_alerts: *no_verdicts}

  - name: A daemon's own troubles
    interval: 5m
    input_series:
      - {series: 'opprofd_history_healthy{host="n2"}', values: 1 0x5}
      - {series: 'opprofd_reload_healthy{host="n2"}', values: 1 0x5}
      - {series: 'opprofd_source_up{host="n1",role="trainer",rank="0",source="native"}', values: 0x6}
      - {series: 'opprofd_source_up{host="n1",role="trainer",rank="1",source="native"}', values: 0x6}
      - {series: 'opprofd_source_up{host="n1",role="worker",source="python"}', values: 0x6}
      - {series: 'opprofd_source_up{host="n1",role="trainer",source="nvml"}', values: 0x6}
      - {series: 'opprofd_source_up{host="n2",role="trainer",source="nvml"}', values: 1 0x5}
      - {series: 'opprofd_gpu_lost{host="n2",gpu="GPU-2"}', values: 0 stale}
      - {series: 'opprofd_rule_can_match{host="n1",rule="gpus",reason="NVML is missing"}', values: 0x300}
      - {series: 'opprofd_rule_matches{host="n1",rule="gpus"}', values: 0x300}
      - {series: 'opprofd_rule_can_match{host="n1",rule="typo"}', values: 1x300}
      - {series: 'opprofd_rule_matches{host="n1",rule="typo"}', values: 0x300}
      - {series: 'opprofd_rule_can_match{host="n1",rule="rare"}', values: 1x300}
      - {series: 'opprofd_rule_matches{host="n1",rule="rare"}', values: 0x300}
      - {series: 'opprofd_rule_matches{host="n2",rule="rare"}', values: 0x100 8 0x200}
      - {series: 'opprofd_certificate_expiry_timestamp_seconds{host="n1",certificate="server"}', values: 1252800x300}
      - {series: 'opprofd_certificate_expiry_timestamp_seconds{host="n2",certificate="server"}', values: 1252800x300}
      - {series: 'opprofd_certificate_expiry_timestamp_seconds{host="n1",certificate="client_ca"}', values: 31536000x300}
    alert_rule_test:
      - eval_time: 15m
        alertname: OpprofdHistoryFailing
        exp_alerts:
          - exp_labels: {severity: warning, host: n2}
            exp_annotations: {summary: "The daemon on n2 cannot write its history. Check the disk."}
      - eval_time: 15m
        alertname: OpprofdReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning, host: n2}
            exp_annotations: {summary: "The daemon on n2 found a bad file at SIGHUP, and keeps its old settings. See its log."}
      - eval_time: 25m
        alertname: OpprofdSourceOff
        exp_alerts:
          - exp_labels: {severity: warning, host: n1, source: native}
            exp_annotations: {summary: "The native source is off on n1. `opprofd check PID` there gives the remedy."}
          - exp_labels: {severity: warning, host: n2, source: nvml}
            exp_annotations: {summary: "The nvml source is off on n2. `opprofd check PID` there gives the remedy."}
      - eval_time: 10m
        alertname: OpprofdRuleCannotMatch
        exp_alerts:
          - exp_labels: {severity: warning, host: n1, rule: gpus, reason: NVML is missing}
            exp_annotations: {summary: "The rule gpus cannot match on n1: NVML is missing"}
      - eval_time: 24h30m
        alertname: OpprofdRuleMatchesNothing
        exp_alerts:
          - exp_labels: {severity: warning, rule: typo}
            exp_annotations: {summary: "The rule typo has matched no process on any node for a day."}
      - {eval_time: 11h, alertname: OpprofdCertificateExpiring, exp_alerts: []}
      - eval_time: 24h
        alertname: OpprofdCertificateExpiring
        exp_alerts:
          - exp_labels: {severity: warning, certificate: server}
            exp_annotations:
              summary: "The server certificate ends in 13d 12h 0m 0s. opprofd_certificate_expiry_timestamp_seconds shows where."

# For Prometheus 2.42 or newer.
groups:
  # A job's alert has only the labels that never change. Its culprit is looked up for the annotations.
  - name: training-jobs
    rules:
      - alert: TrainingJobHung
        expr: max by (training_job, user) (opprofd_job_verdict{outcome="hung"}) == 1
        for: 2m
        keep_firing_for: 3m
        labels: {severity: critical}
        annotations:
          summary: >-
            Job {{ $labels.training_job }} of {{ $labels.user }} stands still.
            `opprofd dump --job {{ $labels.user }}/{{ $labels.training_job }}` shows where.
          culprit: &culprit >-
            {{ $series := printf "opprofd_job_verdict{training_job=%q,user=%q,kind!=''}" $labels.training_job $labels.user }}
            {{- range printf "topk(1, %s) or on () topk(1, sum_over_time(%s[3m]))" $series $series | query }}
            {{- with .Labels.rank }}rank {{ . }} {{ end }}
            {{- with .Labels.host }}on {{ . }}{{ else }}no single rank{{ end }}
            {{- with .Labels.pod }}, in pod {{ . }}{{ end }}
            {{- end }}
      - alert: TrainingJobBottleneck
        expr: |
          max by (training_job, user) (max_over_time(opprofd_job_finding_share_ratio{kind!="hang"}[3m])) > 0.25
            unless on (training_job, user) ALERTS{alertname="TrainingJobHung", alertstate="firing"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Job {{ $labels.training_job }} of {{ $labels.user }} loses {{ $value | humanizePercentage }} of its time.
            `opprofd diagnose --job {{ $labels.user }}/{{ $labels.training_job }}` says why.
          kind: >-
            {{ $series := printf "opprofd_job_finding_share_ratio{training_job=%q,user=%q,kind!='hang'}" $labels.training_job $labels.user }}
            {{- range printf "topk(1, %s) or on () topk(1, sum_over_time(%s[3m]))" $series $series | query }}{{ .Labels.kind }}{{ end }}
          culprit: *culprit

  - name: opprofd
    rules:
      # A fault may come before the first scrape, and increase() sees nothing in a series that begins at 1.
      - alert: GpuFault
        expr: |
          max by (host, gpu) (
            increase(opprofd_gpu_faults_total[10m]) > 0
              or (last_over_time(opprofd_gpu_faults_total[10m]) > 0 unless last_over_time(opprofd_gpu_faults_total[1h] offset 10m))
              or max_over_time(opprofd_gpu_lost[5m]) == 1
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.gpu }} on {{ $labels.host }} raised an XID error or is lost."
      - alert: OpprofdDown
        expr: up{job="opprofd"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The daemon at {{ $labels.instance }} does not answer."
      - alert: OpprofdVerdictsDown
        expr: |
          absent(opprofd_daemon_up == 1)
            or count(max by (address) (opprofd_daemon_up) == 0) > (count(up{job="opprofd"} == 0) or vector(0))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The process that serves the job verdicts (top --metrics) is down or lacks some daemons, so jobs may raise no alerts. See its log."
      - alert: OpprofdHistoryFailing
        expr: min by (host) (opprofd_history_healthy) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The daemon on {{ $labels.host }} cannot write its history. Check the disk."
      # NVML is rightly off on a node without GPUs.
      - alert: OpprofdSourceOff
        expr: |
          min by (host, source) (
            opprofd_source_up{role="trainer", source!="nvml"}
              or (opprofd_source_up{role="trainer"} and on (host) last_over_time(opprofd_gpu_lost[1d]))
          ) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.source }} source is off on {{ $labels.host }}. `opprofd check PID` there gives the remedy."
      - alert: OpprofdRuleCannotMatch
        expr: min by (host, rule, reason) (opprofd_rule_can_match) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The rule {{ $labels.rule }} cannot match on {{ $labels.host }}: {{ $labels.reason }}"
      - alert: OpprofdRuleMatchesNothing
        expr: max by (rule) (opprofd_rule_matches) == 0 and max by (rule) (opprofd_rule_can_match) == 1
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "The rule {{ $labels.rule }} has matched no process on any node for a day."
      # Nodes often share a certificate, so there is one alert for all.
      - alert: OpprofdCertificateExpiring
        expr: min by (certificate) (last_over_time(opprofd_certificate_expiry_timestamp_seconds[10m])) - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: >-
            The {{ $labels.certificate }} certificate
            {{ if gt $value 0.0 }}ends in {{ $value | humanizeDuration }}{{ else }}has ended{{ end }}.
            opprofd_certificate_expiry_timestamp_seconds shows where.
      - alert: OpprofdReloadFailed
        expr: min by (host) (opprofd_reload_healthy) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The daemon on {{ $labels.host }} found a bad file at SIGHUP, and keeps its old settings. See its log."

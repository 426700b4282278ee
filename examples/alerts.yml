# Prometheus rules for the text of headrace.stats().to_prometheus().
groups:
  - name: headrace
    rules:
      # Bytes that another route serves better, or that the caller sent that way, are no fallback.
      - record: instance_mount:headrace_fallback:ratio_rate10m
        expr: |
          sum by (instance, mount) (rate(headrace_not_direct_bytes_total{
            reason!~"host_memory|in_page_cache|fills_page_cache|small_range|ragged_ends|other_route_required"}[10m]))
          / sum by (instance, mount) (rate(headrace_bytes_total{device!="cpu"}[10m]))
      - alert: HeadraceFallsBack
        expr: instance_mount:headrace_fallback:ratio_rate10m > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the bytes between {{ $labels.mount }} and the GPUs
            should go by DMA, and do not. Run 'headrace doctor' on that mount.

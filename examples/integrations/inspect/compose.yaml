services:
  default:
    build: .
    command: tail -f /dev/null
    network_mode: none
    mem_limit: 512mb
    environment:
      POWER: ${SAMPLE_METADATA_POWER:-1}

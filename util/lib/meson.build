skip = find_program('./skip')

# For the tests that are built on client.sh. They spin, so they run one at a time.
with_prefix = find_program('with-prefix')
client_test = {'suite': 'clients', 'is_parallel': false, 'timeout': 200, 'depends': provider}
client_env = {
  'shm': {'FI_PROVIDER_PATH': provider_dir, 'FI_SRD_SHM': '1'},
  'udp': {'FI_PROVIDER_PATH': provider_dir, 'FI_SRD_SHM': '0'},
}

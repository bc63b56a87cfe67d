/** What a peer is told: the first six arguments of its program. */
record Job(String workload, String brokers, String topic, long records, int concurrency, int callMillis) {
    static Job of(String[] arguments) {
        return new Job(arguments[0], arguments[1], arguments[2], Long.parseLong(arguments[3]),
                Integer.parseInt(arguments[4]), Integer.parseInt(arguments[5]));
    }
}

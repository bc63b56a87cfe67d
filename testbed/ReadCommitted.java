import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;

/**
 * Prints what a topic holds under read_committed, once the transactions that are open in it have ended.
 *
 * <p>Arguments: brokers, topic. A line has a record's key, its value and its printable headers, with tabs between.
 */
public final class ReadCommitted {
    private ReadCommitted() {}

    public static void main(String[] arguments) {
        try (var all = consumer(arguments[0], "read_uncommitted"); var reader = consumer(arguments[0], "read_committed")) {
            List<TopicPartition> partitions = all.partitionsFor(arguments[1]).stream()
                    .map(info -> new TopicPartition(info.topic(), info.partition())).toList();
            Map<TopicPartition, Long> ends = all.endOffsets(partitions);
            reader.assign(partitions);
            reader.seekToBeginning(partitions);
            var lines = new StringBuilder();
            while (partitions.stream().anyMatch(partition -> reader.position(partition) < ends.get(partition))) {
                for (var record : reader.poll(Duration.ofMillis(100))) {
                    lines.append(record.key()).append('\t').append(record.value()).append('\t');
                    for (var header : record.headers()) {
                        String value = header.value() == null ? "" : new String(header.value(), StandardCharsets.UTF_8);
                        lines.append(header.key()).append('=').append(value.replaceAll("[^!-~]", "?")).append(' ');
                    }
                    lines.append('\n');
                }
            }
            System.out.print(lines);
        }
    }

    private static KafkaConsumer<String, String> consumer(String brokers, String isolation) {
        Map<String, Object> config = Map.of("bootstrap.servers", brokers, "isolation.level", isolation,
                "allow.auto.create.topics", false, "fetch.max.wait.ms", 50);
        return new KafkaConsumer<>(config, new StringDeserializer(), new StringDeserializer());
    }
}

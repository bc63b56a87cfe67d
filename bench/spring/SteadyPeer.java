import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.time.Instant;
import java.util.Map;
import java.util.UUID;
import java.util.stream.DoubleStream;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.listener.ContainerProperties;
import org.springframework.kafka.listener.KafkaMessageListenerContainer;
import org.springframework.kafka.listener.MessageListener;

/** Spring Kafka at a steady rate and then idle, as one listener container with no application context. */
public final class SteadyPeer {
    private static final int IDLE_SECONDS = 10;

    private SteadyPeer() {}

    public static void main(String[] arguments) throws Exception {
        Job job = Job.of(arguments);
        Meter meter = new Meter(job.records());
        DoubleStream.Builder latencies = DoubleStream.builder();
        ContainerProperties properties = new ContainerProperties(job.topic());
        properties.setGroupId("spring-" + UUID.randomUUID());
        properties.setSyncCommits(false);
        properties.setMicrometerEnabled(false);
        // One commit for each poll would be one for each record.
        properties.setAckMode(ContainerProperties.AckMode.TIME);
        properties.setAckTime(250);
        properties.setMessageListener((MessageListener<byte[], byte[]>) record -> {
            double sent = ByteBuffer.wrap(record.value()).order(ByteOrder.LITTLE_ENDIAN).getDouble();
            if (sent > 0) {
                Instant now = Instant.now();
                latencies.add(now.getEpochSecond() + now.getNano() / 1e9 - sent);
                meter.count();
            }
        });
        Map<String, Object> config = Map.of("bootstrap.servers", job.brokers(), "isolation.level", "read_committed");
        var container = new KafkaMessageListenerContainer<>(
                new DefaultKafkaConsumerFactory<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer()),
                properties);
        container.start();
        while (container.getAssignedPartitions() == null || container.getAssignedPartitions().isEmpty()) {
            Thread.sleep(20);
        }
        System.out.println("ready");
        meter.await();
        meter.p99Seconds = latencies.build().sorted().toArray()[(int) (job.records() * 99 / 100)];
        Thread.sleep(1000);
        long before = Meter.SYSTEM.getProcessCpuTime();
        Thread.sleep(1000L * IDLE_SECONDS);
        meter.idleCores = (Meter.SYSTEM.getProcessCpuTime() - before) / 1e9 / IDLE_SECONDS;
        meter.print("1 consumer");
        System.exit(0);
    }
}

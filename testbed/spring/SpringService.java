import java.math.BigInteger;
import java.nio.ByteBuffer;
import java.util.HashMap;
import java.util.Map;
import java.util.TreeMap;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.springframework.context.annotation.AnnotationConfigApplicationContext;
import org.springframework.core.env.MapPropertySource;
import org.springframework.kafka.annotation.BackOff;
import org.springframework.kafka.annotation.DltHandler;
import org.springframework.kafka.annotation.EnableKafka;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.annotation.RetryableTopic;
import org.springframework.kafka.config.ConcurrentKafkaListenerContainerFactory;
import org.springframework.kafka.config.KafkaListenerEndpointRegistry;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.KafkaAdmin;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.listener.DeadLetterPublishingRecoverer;
import org.springframework.kafka.listener.DefaultErrorHandler;
import org.springframework.kafka.retrytopic.DestinationTopicResolver;
import org.springframework.kafka.retrytopic.SameIntervalTopicReuseStrategy;
import org.springframework.kafka.retrytopic.TopicSuffixingStrategy;
import org.springframework.kafka.support.KafkaHeaders;
import org.springframework.messaging.handler.annotation.Header;
import org.springframework.util.backoff.FixedBackOff;

/**
 * A Spring Kafka service, as its users write one.
 *
 * <p>Each argument is one configuration, as NAME=VALUE pairs with commas between. With `brokers` it consumes until
 * SIGTERM. Without, it prints the topics, groups and delays that Spring works out.
 */
public class SpringService {
    public static class Listener {
        /** A value of `fail N` fails its first N attempts. */
        void handle(ConsumerRecord<String, String> record) {
            var attempts = record.headers().lastHeader("retry_topic-attempts");
            var due = record.headers().lastHeader("retry_topic-backoff-timestamp");
            int attempt = attempts == null ? 1 : ByteBuffer.wrap(attempts.value()).getInt();
            print("call", record.key(), attempt, System.currentTimeMillis(), due == null ? 0 : new BigInteger(due.value()), record.topic());
            if (record.value().startsWith("fail ") && attempt <= Integer.parseInt(record.value().substring(5))) {
                throw new IllegalArgumentException("boom");
            }
        }

        @DltHandler
        public void dead(
                ConsumerRecord<String, String> record,
                @Header(KafkaHeaders.ORIGINAL_TOPIC) String topic,
                @Header(KafkaHeaders.ORIGINAL_PARTITION) int partition,
                @Header(KafkaHeaders.ORIGINAL_OFFSET) long offset,
                @Header(KafkaHeaders.ORIGINAL_TIMESTAMP) long timestamp,
                @Header(KafkaHeaders.DLT_ORIGINAL_CONSUMER_GROUP) String group,
                @Header(KafkaHeaders.EXCEPTION_CAUSE_FQCN) String cause,
                @Header(KafkaHeaders.EXCEPTION_MESSAGE) String message,
                @Header("retry_topic-attempts") int attempts) {
            print("dead", record.key(), record.value(), topic, partition, offset, timestamp, group, cause, message, attempts);
        }
    }

    public static class Default extends Listener {
        @RetryableTopic
        @KafkaListener(topics = "${topic}", groupId = "${group}")
        public void listen(ConsumerRecord<String, String> record) {
            handle(record);
        }
    }

    public static class DelaySingle extends Listener {
        @RetryableTopic(attempts = "${attempts}", backOff = @BackOff(delayString = "${delay}", multiplierString = "${multiplier:}", maxDelayString = "${max:}"),
                retryTopicSuffix = "${base:-retry}")
        @KafkaListener(topics = "${topic}", groupId = "${group}")
        public void listen(ConsumerRecord<String, String> record) {
            handle(record);
        }
    }

    public static class DelayMultiple extends Listener {
        @RetryableTopic(attempts = "${attempts}", backOff = @BackOff(delayString = "${delay}", multiplierString = "${multiplier:}", maxDelayString = "${max:}"),
                sameIntervalTopicReuseStrategy = SameIntervalTopicReuseStrategy.MULTIPLE_TOPICS)
        @KafkaListener(topics = "${topic}", groupId = "${group}")
        public void listen(ConsumerRecord<String, String> record) {
            handle(record);
        }
    }

    public static class IndexSingle extends Listener {
        @RetryableTopic(attempts = "${attempts}", backOff = @BackOff(delayString = "${delay}", multiplierString = "${multiplier:}", maxDelayString = "${max:}"),
                topicSuffixingStrategy = TopicSuffixingStrategy.SUFFIX_WITH_INDEX_VALUE)
        @KafkaListener(topics = "${topic}", groupId = "${group}")
        public void listen(ConsumerRecord<String, String> record) {
            handle(record);
        }
    }

    public static class IndexMultiple extends Listener {
        @RetryableTopic(attempts = "${attempts}", backOff = @BackOff(delayString = "${delay}", multiplierString = "${multiplier:}", maxDelayString = "${max:}"),
                topicSuffixingStrategy = TopicSuffixingStrategy.SUFFIX_WITH_INDEX_VALUE,
                sameIntervalTopicReuseStrategy = SameIntervalTopicReuseStrategy.MULTIPLE_TOPICS)
        @KafkaListener(topics = "${topic}", groupId = "${group}")
        public void listen(ConsumerRecord<String, String> record) {
            handle(record);
        }
    }

    /** Its group comes only from the consumer's properties. */
    public static class Shared extends Listener {
        @RetryableTopic(attempts = "${attempts}", backOff = @BackOff(delayString = "${delay}", multiplierString = "${multiplier:}", maxDelayString = "${max:}"))
        @KafkaListener(topics = "${topic}")
        public void listen(ConsumerRecord<String, String> record) {
            handle(record);
        }
    }

    /** It has only the factory's error handler. */
    public static class Plain extends Listener {
        @KafkaListener(topics = "${topic}", groupId = "${group}")
        public void listen(ConsumerRecord<String, String> record) {
            handle(record);
        }
    }

    @EnableKafka
    public static class Enabled {}

    static void print(Object... fields) {
        System.out.println(String.join("\t", java.util.Arrays.stream(fields).map(String::valueOf).toList()));
    }

    static AnnotationConfigApplicationContext start(Map<String, Object> settings) throws ClassNotFoundException {
        var brokers = settings.get("brokers");
        Map<String, Object> client = new HashMap<>(Map.of("bootstrap.servers", brokers == null ? "127.0.0.1:1" : brokers));
        var template = new KafkaTemplate<>(new DefaultKafkaProducerFactory<>(client, new StringSerializer(), new StringSerializer()));
        Map<String, Object> consumer = new HashMap<>(client);
        consumer.putAll(Map.of("group.id", settings.get("group"), "auto.offset.reset", "earliest", "isolation.level", "read_committed"));
        // Spring fetches again after each failure.
        consumer.put("fetch.max.wait.ms", 10);
        var factory = new ConcurrentKafkaListenerContainerFactory<String, String>();
        factory.setConsumerFactory(new DefaultKafkaConsumerFactory<>(consumer, new StringDeserializer(), new StringDeserializer()));
        factory.setCommonErrorHandler(new DefaultErrorHandler(new DeadLetterPublishingRecoverer(template), new FixedBackOff(0, 1)));
        factory.setAutoStartup(brokers != null);
        factory.getContainerProperties().setPollTimeout(200);

        var context = new AnnotationConfigApplicationContext();
        context.getEnvironment().getPropertySources().addFirst(new MapPropertySource("settings", settings));
        context.getBeanFactory().registerSingleton("kafkaListenerContainerFactory", factory);
        context.getBeanFactory().registerSingleton("kafkaTemplate", template);
        if (brokers != null) {
            context.registerBean(KafkaAdmin.class, () -> new KafkaAdmin(client));
        }
        context.register(Enabled.class, Class.forName("SpringService$" + settings.get("listener")));
        context.refresh();
        return context;
    }

    static void describe(AnnotationConfigApplicationContext context, String source) {
        var resolver = context.getBean(DestinationTopicResolver.class);
        var containers = context.getBean(KafkaListenerEndpointRegistry.class).getListenerContainers();
        var groups = new TreeMap<String, String>();
        containers.forEach(container -> groups.put(container.getContainerProperties().getTopics()[0], container.getGroupId()));
        var main = containers.stream().filter(container -> container.getContainerProperties().getTopics()[0].equals(source));
        var id = main.findFirst().orElseThrow().getListenerId();
        var hops = new StringBuilder();
        var destination = resolver.getDestinationTopicByName(id, source);
        for (int attempt = 1; !destination.isDltTopic(); attempt++) {
            destination = resolver.resolveDestinationTopic(id, destination.getDestinationName(), attempt, new RuntimeException(), 0);
            var name = destination.getDestinationName();
            hops.append(destination.isDltTopic() ? name : name + " " + groups.get(name) + " " + destination.getDestinationDelay() + ", ");
        }
        print(hops);
    }

    public static void main(String[] arguments) throws Exception {
        for (var argument : arguments) {
            Map<String, Object> settings = new HashMap<>();
            for (var pair : argument.split(",")) {
                settings.put(pair.split("=")[0], pair.split("=")[1]);
            }
            var context = start(settings);
            if (settings.containsKey("brokers")) {
                context.registerShutdownHook();
                print("started");
                return;
            }
            describe(context, (String) settings.get("topic"));
            context.close();
        }
    }
}

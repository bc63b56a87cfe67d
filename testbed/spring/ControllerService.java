import java.io.IOException;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Import;

/** Serves the migration guide's controller on a free port, which it prints. */
@EnableAutoConfiguration
@Import(OrdersController.class)
public class ControllerService {
    @Bean
    OrdersController.OrderListener listener() {
        return (order, attempt) -> {
            if (order.cents() < 0) {
                throw new IllegalArgumentException("a negative amount");
            } else if (order.cents() == 0 && attempt == 1) {
                throw new IOException("the bank has hung up");
            }
        };
    }

    public static void main(String[] arguments) {
        var context = SpringApplication.run(ControllerService.class, "--server.address=127.0.0.1", "--server.port=0");
        System.out.println("port=" + context.getEnvironment().getProperty("local.server.port"));
    }
}

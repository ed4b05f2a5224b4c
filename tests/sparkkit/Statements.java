import java.nio.charset.StandardCharsets;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;

/** Runs the Spark SQL on standard input, and prints each row after the word "row". */
public final class Statements {
  private Statements() {}

  public static void main(String[] arguments) throws Exception {
    String script = new String(System.in.readAllBytes(), StandardCharsets.UTF_8);
    SparkSession spark = SparkSession.builder().enableHiveSupport().getOrCreate();
    spark.sparkContext().setLogLevel("ERROR");
    for (String statement : script.split(";")) {
      if (!statement.isBlank()) {
        for (Row row : spark.sql(statement).collectAsList()) {
          System.out.println("row " + row.mkString(" "));
        }
      }
    }
    spark.stop();
    System.exit(0);
  }
}

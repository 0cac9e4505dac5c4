# Every five minutes, each changed row's first and last image goes to blob storage as JSON Lines.
name: azure-sql-to-blob
source:
  url: ${SOURCE_URL}           # sqlserver://shop.database.windows.net/shop?Authentication=ActiveDirectoryMSI
  prepare: auto                # turns change data capture on; without it, `tailrace check --sql` prints the calls
tables: [dbo.People]
target:
  url: az://${CONTAINER}/shop  # the account and its key come from AZURE_STORAGE_CONNECTION_STRING
  format: json
  window: 5m
  net: true                    # a row that came and went within a window is not written at all

from django.db import migrations

from onceward.web.django.schema import ApplyVersion


class Migration(migrations.Migration):
    dependencies = (("onceward", "0001_records"),)
    operations = (ApplyVersion(2),)
